"""What the recorder must know of ATen's ops beyond their schemas and tags."""

import enum

from memstow._text import words
from memstow.formats._aten import NORMS

GRAPH_OP = "memstow_fit::compiled_graph"


class Rule(enum.IntFlag):
    """The numbers are those of csrc/hooks/recorder/op_facts.h."""

    WRITES_STATISTICS = 1
    OVERWRITES_SELF = 2
    FILLS_NOTHING = 4
    NONDETERMINISTIC = 8
    NONDETERMINISTIC_ON_GPU = 16
    NEVER_AGAIN = 32
    COMPILED_GRAPH = 64
    SKIMS_FIRST = 128


_OPS = {
    Rule.WRITES_STATISTICS: NORMS
    | words("""
        batch_norm_gather_stats batch_norm_gather_stats_with_counts batch_norm_update_stats
    """),
    Rule.OVERWRITES_SELF: words("""
        bernoulli_ cauchy_ copy_ exponential_ fill_ geometric_ log_normal_ normal_ random_ uniform_
        zero_
    """),
    Rule.FILLS_NOTHING: words("""
        empty empty_like empty_permuted empty_strided new_empty new_empty_strided
    """),
    # Threads race where indices repeat. A trial would catch that only by luck.
    Rule.NONDETERMINISTIC: words("""
        _index_put_impl_ _unsafe_index_put index_put index_put_ max_unpool2d max_unpool3d put put_
    """),
    # These use atomic adds, or choose freely among equal elements.
    Rule.NONDETERMINISTIC_ON_GPU: words("""
        _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward _ctc_loss_backward
        _efficient_attention_backward _embedding_bag_backward _embedding_bag_dense_backward
        _flash_attention_backward _scaled_dot_product_cudnn_attention_backward
        _scaled_dot_product_efficient_attention_backward
        _scaled_dot_product_flash_attention_backward _upsample_bicubic2d_aa_backward
        _upsample_bilinear2d_aa_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward
        avg_pool3d_backward bincount convolution_backward cumsum cumsum_ embedding_dense_backward
        fractional_max_pool2d_backward fractional_max_pool3d_backward grid_sampler_2d_backward
        grid_sampler_3d_backward histc index_add index_add_ index_copy index_copy_ index_reduce
        index_reduce_ kthvalue max_pool3d_with_indices_backward median nanmedian
        nll_loss2d_forward reflection_pad1d_backward reflection_pad2d_backward
        reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward
        replication_pad3d_backward scatter scatter_ scatter_add scatter_add_ scatter_reduce
        scatter_reduce_ upsample_bicubic2d_backward upsample_bilinear2d_backward
        upsample_linear1d_backward upsample_trilinear3d_backward
    """),
    # These keep state of their own, or hand their tensors to something that does.
    Rule.NEVER_AGAIN: words("_cudnn_init_dropout_state _lazy_clone record_stream"),
    # These read few of their first tensor's bytes or none, so it is not fetched for them.
    Rule.SKIMS_FIRST: words("""
        _embedding_bag _embedding_bag_forward_only _has_compatible_shallow_copy_type embedding
        empty_like full_like index index_select is_pinned new_empty new_empty_strided new_full
        new_ones new_zeros ones_like rand_like randint_like randn_like zeros_like
    """),
}


def op_rules() -> list[tuple[str, Rule]]:
    rules = [(f"aten::{name}", rule) for rule, names in _OPS.items() for name in names]
    return [*rules, (GRAPH_OP, Rule.COMPILED_GRAPH)]
