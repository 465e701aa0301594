/* Copies and fills, as kernels whose argument is their packet and whose groups are its pieces. */
#pragma once
#include "core/packet.h"
#include "work.h"

extern hs_cpu_kernel hs_copy_kernel, hs_fill_kernel;

uint64_t hs_transfer_pieces(const hs_packet *packet);
