/* Puts the skeletons and layouts together. It is compiled once for each instruction set, with
 * TN_CPU_ROUTINES as the name of the result. */
#include "backend/cpu/routines.h"

#include "backend/cpu/layouts/f16.h"
#include "backend/cpu/layouts/f32.h"
#include "backend/cpu/skeletons/attention.h"
#include "backend/cpu/skeletons/delta.h"
#include "backend/cpu/skeletons/epilogue.h"
#include "backend/cpu/skeletons/norm.h"
#include "backend/cpu/skeletons/rows.h"
#include "backend/cpu/skeletons/stream.h"
#include "backend/cpu/skeletons/two_way.h"

#ifdef HAS_BF16_DOT
#include "backend/cpu/layouts/bf16_dot.h"
#else
#include "backend/cpu/layouts/bf16.h"
#endif

const tn_cpu_routines TN_CPU_ROUTINES = {
    .group_rows = GROUP_ROWS,
    .one_pass_rows = TN_MIN((int)ONE_PASS_ROWS, (int)GROUP_ROWS),
    .panel_rows = PANEL,
    .layouts = {[TN_F32] = &f32_layout, [TN_F16] = &f16_layout, [TN_BF16] = &bf16_layout},
    .normalize = normalize,
    .finish = finish,
    .blend = blend,
    .add_plain_row = add_plain_row,
    .gate = gate_row,
    .adjust = adjust,
    .remember = remember,
    .attend = attend,
    .merge = merge,
    .attend_two_way = attend_two_way,
    .recur = recur,
    .stream = stream,
};
