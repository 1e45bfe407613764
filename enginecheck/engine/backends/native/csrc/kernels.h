// Every kernel, compiled once for each instruction set.
#pragma once

#include "attention.h"
#include "matrices.h"
#include "recurrent.h"
#include "routing.h"
#include "rows.h"
#include "sparse.h"
#include "streams.h"

static const Kernel KERNELS[] = {
    {Lookup_declaration, .row = lookup},
    {MatMul_declaration, .whole = matmul, .room = matmul_room},
    {BankMatMul_declaration, .whole = bank_matmul, .room = bank_room},
    {Normalize_declaration, .row = normalize},
    {Activate_declaration, .row = activate},
    {Xielu_declaration, .row = xielu},
    {RoundInt8_declaration, .row = round_int8},
    {Combine_declaration, .row = combine},
    {Affine_declaration, .row = affine},
    {Gather_declaration, .row = gather},
    {Rotate_declaration, .row = rotate},
    {Attend_declaration, .whole = attend, .room = attend_room},
    {Convolve_declaration, .whole = convolve},
    {DeltaRule_declaration, .whole = delta_rule},
    {Scan_declaration, .whole = scan},
    {Softmax_declaration, .row = softmax},
    {Route_declaration, .whole = route, .room = route_room},
    {Pick_declaration, .row = pick},
    {SparseMix_declaration, .row = sparse_mix},
    {Mix_declaration, .row = mix},
    {KeepRows_declaration, .whole = keep_rows},
    {Select_declaration, .whole = select_entries, .room = select_room},
    {SparseAttend_declaration, .whole = sparse_attend, .room = sparse_room},
    {Compress_declaration, .whole = compress},
    {Sinkhorn_declaration, .row = sinkhorn},
    {MixStreams_declaration, .row = mix_streams},
    {LookupIds_declaration, .row = lookup_ids},
    {NULL},
};
