/* Kernels see __half without asking; this only lets their #include succeed. */
#pragma once
#include <hs_cpu/half.hpp>
