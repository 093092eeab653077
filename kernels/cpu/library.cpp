// The CPU kernels, as one unit that build.py compiles and library.py calls.
#include "attention.h"
#include "delta_rule.h"
#include "experts.h"
#include "gate.h"
#include "matrix.h"
#include "norm.h"
#include "rotary.h"
#include "sampling.h"

EXPORT Pool* open_pool(int64_t threads) { return new Pool(threads); }
EXPORT void close_pool(Pool* pool) { delete pool; }
