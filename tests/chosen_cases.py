"""The cases of the shared tests that the slow back ends run, unless ANYATTN_TEST_ALL=1.

The files `conformance/test_every_*.py` run in full, and reach every operator, option and dtype.
The cases here add what those calls cannot show. A key is a test's place, less each "test_", and a
case is named by its id, less the back end's name.
"""

# For every slow back end but the emulated GPU. On lavapipe each new kernel takes about a second,
# so most of these share the plain float32 ones.
EVERYWHERE = {
    "conformance/accuracy::one_key_far_above_the_rest": ["decode-512"],
    "conformance/edge_cases::row_with_no_key_is_zero": ["folded heads-131-66-float32"],
    "conformance/edge_cases::row_of_the_lowest_number_is_not_hidden": ["folded heads-float32-131"],
    "conformance/edge_cases::scores_below_a_stand_in_for_minus_infinity": ["one head-1e+18-131"],
    "conformance/edge_cases::nan_in_an_unused_cache_slot": ["one head-131"],
    "conformance/edge_cases::nan_in_a_query_is_not_swallowed": ["one head-131"],
    "conformance/edge_cases::zero_or_negative_scale": ["one head-0-rows0", "one head--1-rows1"],
    "conformance/not_finite::a_key_spoils_only_the_rows_that_see_it": [
        "decode-v-inf-causal",
        "prefill-v-nan-causal",
    ],
    "conformance/not_finite::one_nan_in_a_key_spoils_its_head": ["decode-None-512"],
    "conformance/not_finite::one_nan_in_a_value_spoils_its_column": ["decode-64"],
    "conformance/positions::extreme_offsets": ["decode-4294967301"],
    "conformance/positions::a_table_is_not_read_for_padding": ["decode"],
    "conformance/positions::q_lengths_move_the_default_offset": ["decode-[4, 1]"],
    "conformance/positions::windows": ["prefill-(0, 0)-False"],
    "conformance/shapes::empty_axes": ["decode-queries", "prefill-keys"],
    "conformance/varlen::nan_stays_in_its_sequence": ["3"],
    "expr/tables::an_index_out_of_range_raises_before_anything_is_written": [
        "decode-149-0-mask_mod"
    ],
    "expr/types::the_buckets_of_t5": ["decode"],
}

# For "triton" on the emulated GPU, where each new kernel takes one or two seconds. Each paragraph
# shares its kernels.
ON_THE_EMULATED_GPU = {
    "conformance/accuracy::one_key_far_above_the_rest": ["decode-512"],
    "conformance/edge_cases::nan_in_a_query_is_not_swallowed": ["one head-131"],
    "conformance/edge_cases::scores_below_a_stand_in_for_minus_infinity": ["one head-1e+18-131"],
    "conformance/not_finite::one_nan_in_a_key_spoils_its_head": ["decode-None-512"],
    "conformance/not_finite::one_nan_in_a_value_spoils_its_column": ["decode-64"],
    "conformance/shapes::empty_axes": ["decode-queries"],

    "conformance/edge_cases::row_with_no_key_is_zero": ["folded heads-131-66-float32"],
    "conformance/edge_cases::row_of_the_lowest_number_is_not_hidden": ["folded heads-float32-131"],

    "conformance/edge_cases::nan_in_an_unused_cache_slot": ["one head-131"],

    "conformance/edge_cases::zero_or_negative_scale": ["one head-0-rows0", "one head--1-rows1"],

    "conformance/varlen::nan_stays_in_its_sequence": ["3"],

    "conformance/kv_indices::integers_of_any_type": ["[5 2]"],

    "expr/tables::an_index_out_of_range_raises_before_anything_is_written": [
        "decode-149-0-mask_mod"
    ],

    "expr/types::functions_hit_the_results_that_their_type_holds": ["decode-float64"],

    "training/dropout::a_block_of_a_longer_call_has_its_part_of_the_pattern": [""],

    "training/positions::a_right_padded_batch": [""],

    "tune/search::each_back_end_has_candidates_and_follows_their_records": ["1", "500"],
}  # fmt: skip

# Parts of the names of the cases that run on the emulated A100. All others run on the H100.
ON_SM_80 = [
    "test_calls[triton-plain-decode",
    "test_calls[triton-bshd-decode",
    "test_calls[triton-paged-decode",
    "test_calls[triton-varlen",
    "test_calls[triton-odd head sizes",
    "test_every_dtype[triton-bfloat16",
    "test_every_option[triton-varlen",
]

# For the back ends that can afford a case of every test. They run a test's first case that is not
# float64, unless that is trivial or beyond them, and another is named here.
IN_PLACE_OF_THE_FIRST = {
    "conformance/accuracy::128k_keys": ["prefill"],
    "conformance/accuracy::scales": ["decode--0.35"],
    "conformance/edge_cases::mask_values_near_the_limits_keep_their_order": ["one head--1-1-131"],
    "conformance/masks::every_axis_may_be_broadcast": ["decode-(True, False, True, True)-bool"],
    "conformance/masks::leading_axes_may_be_left_out": ["decode-2-float32"],
    "conformance/not_finite::keys_hidden_from_every_row_do_not_matter": [
        "decode-kv-nan-kv_lengths"
    ],
    "conformance/paged::any_page_size": ["decode-{'causal': True}-17"],
    "conformance/quantised::every_bit_pattern_in_every_column": ["decode-k-float8_e4m3fn"],
    "conformance/score_options::a_sink_counts_once_however_the_keys_are_split": [
        "decode-[0, 3, 7, -2]-1600"
    ],
    "conformance/shapes::query_counts": ["65-True"],
    "conformance/shapes::key_counts": ["prefill-65-True"],
    "conformance/shapes::head_sizes": ["decode-80"],
    "conformance/shapes::any_block_q": ["decode-7"],
    "conformance/shapes::any_block_kv": ["decode-100"],
    "conformance/strides::all_tensors_placed_at_once": ["decode-float32"],
    "expr/tables::any_strides": ["decode-reversed"],
    "training/options::bias_of_every_broadcast_shape": ["(2, 1, 101, 1)-False"],
    "training/shapes::queries": ["25-True"],
    "training/shapes::keys": ["65-True"],
    "training/shapes::head_sizes": ["40-3"],
    "training/shapes::tiles": ["(30, 7)"],
}

# Tests for which the `test_every_*.py` files stand.
REPLACED = [
    "conformance/accuracy::every_dtype",
    "conformance/accuracy::k_and_v_in_their_own_dtypes",
    "conformance/accuracy::odd_head_sizes_in_other_dtypes",
    "conformance/accuracy::out_dtype",
    "conformance/combinations::random_calls",
    "conformance/combinations::random_calls_with_a_nan",
    "conformance/quantised::every_dtype",
    "conformance/quantised::a_floating_q_over_a_quantised_cache",
    "conformance/quantised::out_dtype_of_a_quantised_q",
    "conformance/quantised::scales_broadcast",
    "conformance/score_options::alibi_counts_from_the_position",
    "conformance/score_options::bias_broadcasts",
    "conformance/score_options::bias_with_a_mask",
    "conformance/score_options::each_step_follows_the_one_before",
    "conformance/user_functions::mask_mod_gets_the_entry_the_query_head_the_row_and_the_key",
    "conformance/user_functions::score_mod_gets_the_entry_the_query_head_the_row_and_the_key",
    "conformance/user_functions::documents_and_relative_positions_from_tables",
    "conformance/variant_combinations::random_calls",
    "expr/integer_operations::operands_from_tables",
    "expr/integer_operations::operands_from_indices_and_captured_numbers",
    "expr/random_functions::kernels_agree_with_the_framework",
    "expr/tables::every_dtype_by_row_and_by_key",
    "training/combinations::random_call",
    "training/dropout::both_passes_drop_the_same_scores",
    "training/dropout::with_a_bias_and_sinks",
    "training/functions::operations",
    "training/functions::indices_and_tables",
    "training/options::alibi",
    "training/options::boolean_masks",
    "training/options::floating_masks",
    "training/options::a_mask_beside_a_bias",
    "training/options::half_precision_options",
    "training/options::sinks",
    "training/shapes::dtypes",
    "training/shapes::grouped_heads",
    "training/varlen::bias_and_sinks",
    "training/varlen::functions_count_from_the_start_of_each_sequence",
]
