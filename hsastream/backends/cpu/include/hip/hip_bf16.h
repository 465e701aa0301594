#pragma once
#include <hs_bf16.hpp>
