// An attention sink is one more score in a head's softmax, and has no value.
#pragma once
#include <common.cuh>

// Returns the sink's weight beside scores whose base-2 reference is `max_score`. An infinite weight gives outputs of zero.
DEVICE float sink_weight(float sink, float max_score) { return power_of_two(fmaf(sink, 1.44269504f, -max_score)); }
