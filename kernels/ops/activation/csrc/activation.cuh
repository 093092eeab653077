// The gated activation that `Activation` in interface.py defines.
#pragma once
#include <common.cuh>

DEVICE float activate(float gate, float up, float slope, float cubic, float limit) {
  gate = fminf(gate, limit), up = fmaxf(fminf(up, limit), -limit);
  return __fdividef(gate, 1 + power_of_two(-1.44269504f * gate * (slope + cubic * gate * gate))) * up;
}
