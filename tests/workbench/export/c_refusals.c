/* Valid as C and as C++. Uses two exports at once, and gives one every kind of bad argument. */
#include "first.h"
#include "second.h"

#include <math.h>
#include <stdio.h>

static first_input q[2 * 4 * 3 * first_HEAD_SIZE], k[2 * 2 * 5 * first_HEAD_SIZE];
static first_input v[2 * 2 * 5 * first_VALUE_SIZE];
static first_output out[2 * 4 * 3 * first_VALUE_SIZE];
enum { TOKEN = 4 * (first_HEAD_SIZE + first_VALUE_SIZE) };
static float fused[2 * 3 * TOKEN + 1];
static char workspace[1 << 20];
static int failures;

#define CHECK(condition) \
    if (!(condition)) failures++, printf("line %d\n", __LINE__)
#define GIVES(change, expected) \
    a = fine, threads = 1, size = sizeof workspace, change; \
    CHECK(first_prepare(&a, threads, workspace, size) == expected)
#define REFUSED(change, error) \
    CHECK(first_prepare(&fine, 1, workspace, sizeof workspace) == 1); \
    GIVES(change, ANYATTN_ERROR_##error); \
    CHECK(first_work(workspace) == ANYATTN_ERROR_WORKSPACE); \
    CHECK(anyattn_error_text(ANYATTN_ERROR_##error) != anyattn_error_text(-99))

int main(void) {
    anyattn_arguments a, fine = first_arguments(2, 4, 2, 3, 5);
    const int64_t too_long[] = {5, 6}, negative[] = {-1, 0}, too_far[] = {0, INT64_MIN};
    const int32_t page_numbers[] = {0, 0};
    int64_t threads, size;
    fine.q = q, fine.k = k, fine.v = v, fine.out = out;

    REFUSED(a.version++, VERSION);
    REFUSED(a.q = NULL, NULL);
    REFUSED(a.k = NULL, NULL);
    REFUSED(a.v = NULL, NULL);
    REFUSED(a.out = NULL, NULL);
    REFUSED(a.batch = -1, SIZE);
    REFUSED(a.heads = INT64_MIN, SIZE);
    REFUSED(a.queries = INT64_MAX, SIZE);
    REFUSED(a.keys = (1 << 30) + 1, SIZE);
    REFUSED(a.batch = a.keys = 1 << 30, SIZE);
    REFUSED(a.kv_heads = 0, HEADS);
    REFUSED(a.kv_heads = 3, HEADS);
    REFUSED(a.scale = NAN, SCALE);
    REFUSED(a.scale = -1e39, SCALE);
    REFUSED(a.causal = 2, VISIBILITY);
    REFUSED(a.window_left = -2, VISIBILITY);
    REFUSED(a.window_right = -2, VISIBILITY);
    REFUSED(a.kv_lengths = too_long, LENGTHS);
    REFUSED(a.kv_lengths = negative, LENGTHS);
    REFUSED(a.q_offsets = too_far, LENGTHS);
    REFUSED(a.out = q, OVERLAP);
    REFUSED(a.out = q + 1, OVERLAP);
    REFUSED(a.out = k + sizeof k / sizeof *k - 1, OVERLAP);
    REFUSED(a.v = out + sizeof out / sizeof *out - 1, OVERLAP);
    REFUSED(a.lse = out + 7, OVERLAP);
    REFUSED(a.lse = v + 7, OVERLAP);
    REFUSED(a.mask = k, OPTION);
    REFUSED(a.block_table = page_numbers, OPTION);
    REFUSED(a.out_strides.head = 0, OVERLAP);
    REFUSED(a.out_strides.row--, OVERLAP);
    REFUSED(a.out_strides.batch = -a.out_strides.head, OVERLAP);
    REFUSED(threads = 0, THREADS);
    REFUSED(size = first_workspace_size(&a, 1) - 1, WORKSPACE);
    CHECK(first_workspace_size(NULL, 1) == ANYATTN_ERROR_NULL);
    CHECK(first_prepare(&fine, 1, NULL, sizeof workspace) == ANYATTN_ERROR_NULL);
    CHECK(first_prepare(&fine, 1, workspace, 0) == ANYATTN_ERROR_WORKSPACE);
    CHECK(first_work(NULL) == ANYATTN_ERROR_NULL);

    GIVES(a.heads = 0, 0);
    GIVES((a.batch = 0, a.out = NULL), 0);
    GIVES(a.window_left = a.window_right = INT64_MAX, 1);
    CHECK(second_work(workspace) == ANYATTN_ERROR_WORKSPACE);

    /* Slices of one array may lie among each other, as long as they share no element. */
    fine.q = fused, fine.q_strides = anyattn_paged(3, 4, first_HEAD_SIZE);
    fine.out = fused + 4 * first_HEAD_SIZE, fine.out_strides = anyattn_paged(3, 4, first_VALUE_SIZE);
    fine.q_strides.row = fine.out_strides.row = TOKEN;
    fine.q_strides.batch = fine.out_strides.batch = 3 * TOKEN;
    REFUSED(a.out = fused + 4 * first_HEAD_SIZE - 1, OVERLAP);
    REFUSED(a.out = fused + 4 * first_HEAD_SIZE + 1, OVERLAP);
    fine.out = out, fine.out_strides = anyattn_dense(4, 3, first_VALUE_SIZE);

    /* Equal scores give the mean of the values. */
    v[0] = 10;
    CHECK(first_run(&fine, workspace, sizeof workspace) == 0 && out[0] == 2);
    CHECK(fine.causal == 0 && second_arguments(1, 1, 1, 1, 1).causal == 1);
    return failures;
}
