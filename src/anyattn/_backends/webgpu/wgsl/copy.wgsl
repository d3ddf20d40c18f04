// Copies a window of one strided array of four axes into another, an element for each thread.

@compute @workgroup_size(THREADS)
fn copy(@builtin(global_invocation_id) thread: vec3u) {
    let lengths = vec4i(args.length0, args.length1, args.length2, args.length3);
    let steps = vec4i(lengths.y * lengths.z * lengths.w, lengths.z * lengths.w, lengths.w, 1);
    if i32(thread.x) < lengths.x * steps.x {
        let starts = vec4i(args.start0, args.start1, args.start2, args.start3);
        let at = starts + i32(thread.x) / steps % lengths;
        let bits = source_fetch(source_row(at.x, at.y, at.z) + at.w * args.source_stride3);
        copy_put(copy_row(at.x, at.y, at.z) + at.w * args.copy_stride3, bits);
    }
}
