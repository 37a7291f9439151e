// The MTP layer's input: the next token's embedding beside each stream of the trunk's state, both normalised.
#define BLOCK_THREADS 1024
#include "activations.h"

// A task is one stream of one row. Those of the first row also keep the state that the next window starts from.
KERNEL(join_state, JoinArgs) {
  const Window *window = a->window;
  int width = a->out.width / 2;
  WAIT();
  TASKS(task, MAX(window->rows, window->carry >= 0) * a->streams) {
    int row = task / a->streams, stream = task % a->streams, from = row + window->state_first;
    float *carried = a->carried + stream * width, squares[2] = {0, 0};
    const float *state = from < 0 ? carried : a->states + ((i64)from * a->streams + stream) * width;
    const float *parts[2] = {a->embedded + (i64)(row + window->embedded_first) * width, state};
    if (row < window->rows) {
      EACH(i, width) squares[0] += parts[0][i] * parts[0][i], squares[1] += state[i] * state[i];
      UNROLL for (int part = 0; part < 2; part++) {
        const float *norm = part ? a->state_norm + stream * width : a->embedding_norm;
        float inverse = inverse_rms(block_sum(squares[part]), width, a->eps), values[SLOTS(32)];
        WARPS(group, width / 32) {
          OWN(j, i, 32) values[j] = parts[part][32 * group + i] * inverse * norm[32 * group + i];
          publish(&a->out, task, part * width / 32 + group, values);
        }
      }
    }
    SYNC();
    if (row == 0 && window->carry >= 0) EACH(i, width)
      carried[i] = a->states[((i64)window->carry * a->streams + stream) * width + i];
  }
}
