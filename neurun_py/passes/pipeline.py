"""The optional passes, in the order in which they run."""

from neurun_py.passes.column_as_row import column_as_row
from neurun_py.passes.compose_permutes import compose_permutes
from neurun_py.passes.convolve_before_resize import convolve_before_resize
from neurun_py.passes.drop_unread_channels import drop_unread_channels
from neurun_py.passes.engine import Pass
from neurun_py.passes.fold_batch_norm import fold_batch_norm
from neurun_py.passes.fold_permutes import fold_permute_into_weights, fold_transpose_into_matmul
from neurun_py.passes.fuse_activation import fuse_activation
from neurun_py.passes.fuse_attention import fuse_attention, fuse_cache
from neurun_py.passes.fuse_formulas import fuse_gelu, fuse_hard_swish, fuse_softmax, fuse_swish
from neurun_py.passes.fuse_layer_norm import fuse_layer_norm
from neurun_py.passes.fuse_rotary import fuse_rotary
from neurun_py.passes.lift_elementwise import lift_elementwise
from neurun_py.passes.move_permute_up import move_permute_up
from neurun_py.passes.permutation_elimination import permutation_elimination
from neurun_py.passes.permute_as_reshape import permute_as_reshape
from neurun_py.passes.select_rows_early import select_rows_early
from neurun_py.passes.simplify import fold_constants, remove_dead, remove_identities
from neurun_py.passes.squash_equal_siblings import squash_equal_siblings
from neurun_py.passes.tabulate import quantize_before_move, tabulate
from neurun_py.passes.tie_weights import tie_weights
from neurun_py.passes.windows import fold_pad, pool_as_mean, separate_pool, trim_window

_LAYOUT = (
    compose_permutes,
    squash_equal_siblings,
    move_permute_up,
    lift_elementwise,
    fold_permute_into_weights,
    fold_transpose_into_matmul,
    permute_as_reshape,
)

# Formulas come before the folds, which would take away their constants.
BEFORE_LOWERING: tuple[Pass, ...] = (
    remove_dead,
    fold_constants,
    remove_identities,
    quantize_before_move,
    tabulate,
    fuse_layer_norm,
    fuse_gelu,
    fuse_hard_swish,
    fuse_swish,
    fuse_softmax,
    fuse_rotary,
    fuse_attention,
    fuse_cache,
    pool_as_mean,
    *_LAYOUT,
    fold_batch_norm,
    fuse_activation,
    fold_pad,
    trim_window,
    separate_pool,
    column_as_row,
    convolve_before_resize,
    select_rows_early,
    drop_unread_channels,
    tie_weights,
)

AFTER_LOWERING: tuple[Pass, ...] = (permutation_elimination, *_LAYOUT)

PASS_NAMES = tuple(dict.fromkeys(each.name for each in (*BEFORE_LOWERING, *AFTER_LOWERING)))
