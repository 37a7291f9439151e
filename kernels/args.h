// What Python passes to each kernel. cffi reads this file too, so it holds plain structs only.
// Sizes that shape a kernel's registers are compile-time constants instead; each kernel lists its own.

// ---- Operands

// Rows of inputs, twice: as floats for float weights, and as int8 blocks for quantised ones.
typedef struct { float *values; void *blocks; int width; } Activations;

// Weights in tiles of 32 rows. In an expert, `address` counts from the expert's first byte.
typedef struct { unsigned long long address; int type, tiles, tile_bytes; } Matrix;

// A stretch of each row of a projection's output.
typedef struct { const float *values; int stride; } Columns;

// ---- One window

typedef struct {
  unsigned long long seed;
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  int top_k;
} SamplingArgs;

// Written by Python. It stays fixed from a window's second kernel on, so kernels may read it before they wait.
typedef struct {
  SamplingArgs sampling;
  int position, rows;
  int head_first, head_rows;  // the rows that get logits
  int sample;                 // whether to draw a token from the first of those
  int admit;                  // whether what crosses the link stays
  float link_share;
} Window;

// Mapped host memory through which the GPU and the pool talk. Each writer has a cache line of its own.
typedef struct {
  long long request, after_request[7];  // GPU: ticket << 16 | job
  long long served, after_served[7];    // pool: the last request it has finished
  long long launched, after_launched[7];  // Python: windows queued so far
  long long finished, timed_out, after_finished[6];  // GPU
  Window window;  // GPU: the window in flight, for the pool's jobs
} Mailbox;

// The GPU's side of that talk, in its own memory.
typedef struct { Mailbox *mailbox; long long tickets, awaited, windows, patience_ns; } Courier;

typedef struct { Courier *courier; const int *orders[2]; int *copy; int words, job; } OpenArgs;
typedef struct { Courier *courier; const Window *window; const float *rows; Activations out; } ReceiveArgs;
typedef struct {
  Courier *courier;
  const unsigned char *served;
  const unsigned long long *table;
  unsigned char *reports[2];
  int experts;
} CloseArgs;

// ---- Dense layers

typedef struct {
  const int *rows, *first_row;
  Activations x;
  Matrix matrices[5];
  float *out;  // [row][split][tiles * 32]
  int tiles, splits, ways;
} MatmulArgs;

typedef struct {
  const Window *window;
  Courier *courier;                    // set if the pool may have computed some terms
  const float *terms, *pool_terms;     // [row][term][width]
  const float *weights;                // [row][term], or null for ones
  const unsigned char *from_pool;      // [row][term]
  const float *gains;                  // [row][stream], or null to use `gain`
  const float *before;                 // [row][stream][width], or null for zeros
  float *after;
  const float *norm;
  Activations normed;
  float gain, eps;
  int streams;
} ResidualArgs;

typedef struct {
  const Window *window;
  Columns low, inject;  // each in SPLITS partial sums
  Activations normed, out;
  Matrix up;
  float *gains;
} MixArgs;

typedef struct {
  const Window *window;
  Columns qkv, gate, beta, alpha;
  const float *conv, *rate, *bias, *norm;
  float *state, *history;
  Activations out;
  float eps;
  int key_heads, heads, sigmoid_gate;
} DeltaNetArgs;

typedef struct {
  const Window *window;
  Columns q, k, v, index_q, index_k;
  const float *q_norm, *k_norm, *index_q_norm, *index_k_norm, *rope;
  float *queries, *index_queries, *index_keys, *index_history, *scores, *partials;
  unsigned short *keys, *values;  // [kv head][context][HEAD] halves
  int *chosen;
  Activations out;
  float eps, scale;
  int kv_heads, context, splits;
} AttentionArgs;

typedef struct {
  const Window *window;
  Columns key, value;
  const float *query, *key_norm, *conv_norm, *conv;
  float *gated, *normed, *history, *residual;
  float eps;
  int width, streams, taps, dilation;
} NgramArgs;

// ---- Experts

// An expert and the (row, choice) pairs that want it. With a `source`, it must first be copied from there.
typedef struct { unsigned long long weights, source; int first, count, shared; } Job;
typedef struct { int *count; Job *jobs; int *pairs; } Jobs;

typedef struct {
  const Window *window;
  Courier *courier;
  Columns logits, shared_logit;  // each in SPLITS partial sums
  Activations x, pool_x;
  Jobs gpu, pool;
  int *choices;                  // [row][choice]
  float *weights;
  unsigned char *from_pool, *served;
  unsigned long long *table;     // every expert's address in the cache, or 0
  const float *priority;
  const int *victims;            // experts to evict, first first; -1 ends the queue
  int *victims_used;
  unsigned long long store, pool_store;  // the layer's experts in RAM, as the GPU and the pool address them
  unsigned long long expert_bytes, shared_expert;
  int first_expert, job, float_input;
  float *credit;                 // the fraction of a miss that the link is owed
} RouteArgs;

typedef struct { Matrix gate, up, down; } Ffn;

typedef struct {
  Jobs work;
  Ffn ffns[2];  // routed, shared
  Activations x, hidden;
  float *out;
  unsigned char *scratch;  // a place for each block to put weights that have no slot
  int scratch_bytes, choices;
} ExpertArgs;

// ---- Sampling

typedef struct {
  const Window *window;
  const float *logits;
  float *scores, *peaks;
  int *seen;  // twice the times a token was generated, plus one if the prompt has it
  int *tokens;
  float logit_scale;
} SampleArgs;

// ---- Host only

typedef struct { const unsigned char *data; long long row_bytes; int type, columns; } Table;

typedef struct { Table table; unsigned char *out; long long rows, batches, batch_stride, out_stride; } RepackArgs;
typedef struct { Table table; float *out; long long rows; } DequantizeArgs;

typedef struct {
  const Window *window;
  const int *tokens;
  Table embedding, ngrams;
  float *embedded, *ngram_rows;
  const unsigned long long *multipliers, *sizes, *offsets;
  int heads, heads_per_ngram, reset_token;
} ReadArgs;

typedef struct { void *kernel; const void *args; } Step;
typedef struct { const Step *steps; int count; } Steps;
