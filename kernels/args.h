// What Python passes to each kernel. cffi reads this file too, so it holds plain structs only.
// Sizes that shape a kernel's registers are compile-time constants instead; each kernel lists its own.

// ---- Sizes that Python reads too

#define WINDOW_ROWS 8     // of one text
#define MOST_TEXTS 8
#define MOST_PARTS 3      // that a pipelined window is cut into
#define CUT_ROWS 12       // of all those parts together
#define REPORTED_ROWS 64  // of a longer chunk, the report has the routing of the last ones
#define SHARES 32         // beyond this many misses, the link's share stays the same
#define NEAR_VICTIMS 32   // that the planner looks up while the router chooses, even past the end of a queue

// ---- Operands

// Rows of inputs, in whichever forms their readers want: floats, int8 blocks, or halves for the tensor cores.
typedef struct { float *values; void *blocks; unsigned short *halves; int width; } Activations;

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

// One text's rows of a window. Its state, its KV cache and its tokens are those of its `slot`.
typedef struct {
  SamplingArgs sampling;
  int slot, rows;
  int drafts;          // how many of the last rows may be taken back
  int mtp;             // whether the MTP layer makes those
  int end, stops[8];   // the position of the last token to draw, and the tokens that end a reply sooner
  int position;        // like the next, from the cursor if the window continues
  int replay;          // drafts that the last window accepted, which the recurrent state has yet to take in
  // Worked out on the device
  int first_row, drawn_position;
  int logged;          // in a later part of a cut window: the drafts before it, which are still guesses
  // For the MTP layer: the trunk's rows that its own come from (-1 is the carried state), and the row to carry
  int first_state, second_state, first_embedded, carry;
} Text;

// One pass of the model. It stays fixed from a program's second kernel on, so kernels may read it before they wait.
typedef struct {
  int all_logits;      // or only those of the last certain row and the drafts
  int sample;          // whether to draw tokens
  int continues;       // whether it goes on with replies, which may have ended since Python last looked
  int announced;       // whether the earlier stages learn their rows from the last
  int cuts[MOST_PARTS];  // the rows up to the end of each part, and 0 for the last
  int turn;            // which of the boxes between stages it uses
  int prompt_end;      // how far the reader may look ahead
  int vocab, draft_vocab;
  float draft_floor;   // the probability below which the drafter gives up
  int admit;           // whether what crosses the link stays
  int tail_skip;
  float link_ns;       // the least time that a byte takes over the link
  // Worked out on the device
  int part, rows, stream_rows, head_first, head_rows;
  int texts;
  Text text[MOST_TEXTS];
} Window;

// Where a text stands. Only the last stage knows, since it alone has seen which drafts were accepted.
typedef struct { int position, replay, ended, held, inputs[WINDOW_ROWS], drawn[WINDOW_ROWS]; float confidence; } Cursor;

// What the last stage tells the others of a pass: its rows, and their tokens with the eight before them.
typedef struct { Text text[MOST_TEXTS]; int tokens[MOST_TEXTS][16]; } Note;

// One run of the planner, with the times at which it ended and the GPU's and the pool's experts were done.
typedef struct {
  long long planned, computed, served, ticket;
  int layer, rows, hits, linked, pooled, skipped, from_disk;
} Visit;

// How a window went: for each text, and when each of its parts began and ended.
typedef struct { int position, replay, rows, ended, count, tokens[CUT_ROWS]; } Result;
typedef struct {
  long long opened, closed, began[MOST_PARTS], ended[MOST_PARTS];
  int visits;
  Result results[MOST_TEXTS];
} Outcome;

typedef struct { int slot, position, rows; } Span;

// Mapped host memory through which the GPU and the pool talk. Each writer has a cache line of its own.
typedef struct {
  long long request, after_request[7];                // GPU: ticket << 16 | job
  long long served, unread, after_served[6];          // pool: the last request finished; whether a read failed
  long long launched, after_launched[7];              // Python: windows queued so far
  long long finished, timed_out, after_finished[6];   // GPU
  Span spans[MOST_TEXTS];                             // GPU: what the reader is to read
  int rows, prompt_end, after_spans[6];
  int job_ns[1024];                                   // pool: how long each ticket took
} Mailbox;

// The GPU's side of that talk, in its own memory.
typedef struct {
  Mailbox *mailbox;
  Visit *visits;
  long long patience_ns, tickets, awaited, windows, visited, link_busy_until, routed_layer;
  int drafted, untaken, parts, announced;  // in this window so far
  Outcome outcome;
} Courier;

// Each slot's tokens, `room` apart.
typedef struct { int *ids; int room; } Tokens;

typedef struct {
  Courier *courier;
  Cursor *cursors;                // null before the last stage
  const int *orders[2];
  Window *whole, *trunk, *draft;  // as Python ordered it, the part that the trunk is on, and the MTP layer's
  Tokens tokens;
  const Note *notes_in;           // [turn][part], from the stage before
  Note *notes_out;
  int *seen;                      // [slot][token]
  int order_words, streams, job;
} WindowArgs;

typedef struct { const int *flag; unsigned long long condition; } DecideArgs;
typedef struct { Courier *courier; int job; } PostArgs;
typedef struct { Courier *courier; const Window *window; const float *rows; Activations out; } ReceiveArgs;

typedef struct {
  Courier *courier;
  const Window *window;
  float *residual, *embedded;
  float *box;  // [turn][row][stream, and then the embedding][width]
  int box_rows, streams, width;
} HandOffArgs;

typedef struct { Outcome *outcome; Visit *visits; short *routing; unsigned char *resident; } Report;

typedef struct {
  Courier *courier;
  const unsigned long long *table;
  const short *routing;
  Report reports[2];
  int experts, used;
} CloseArgs;

// ---- Dense layers

typedef struct {
  const int *rows, *first_row, *outputs;  // the last two may be null: from row 0, and every output
  Activations x;
  Matrix matrices[5];
  float *out;  // [row][split][tiles * 32]
  int tiles, splits, ways, in_rounds;
  int rehearsing;  // the tasks that are likely to start well before their inputs exist
} MatmulArgs;

typedef struct { Matrix matrices[5]; unsigned short *out; int tiles, columns; } ExpandArgs;

typedef struct {
  const Window *window;
  Courier *courier;                    // if the terms are a window's experts
  const float *terms, *pool_terms;     // [row][term][width], or with `by_stream` [row][stream][term][width]
  const float *weights;                // [row][term], or null for ones
  const unsigned char *from_pool;      // [row][term]
  const float *gains;                  // [row][stream], or null to use `gain`
  const float *before;                 // [row][stream][width], or null for zeros
  float *after;
  const float *norm;                   // null if nothing reads `normed`
  Activations normed;
  float gain, eps;
  int streams, by_stream;
} ResidualArgs;

typedef struct {
  const Window *window;
  Columns low, inject;  // each in SPLITS partial sums
  Columns gates;
  Activations code, normed, out;
  Matrix up;
  float *gains;
} MixArgs;

typedef struct {
  const Window *window;
  Columns qkv, gate, beta, alpha;
  const float *conv, *rate, *bias, *norm;
  float *state[MOST_TEXTS], *history[MOST_TEXTS], *log[MOST_TEXTS];
  unsigned short *mixed;           // these three are between a long chunk's kernels
  void *couplings;
  float *outputs;
  Activations out;
  float eps;
  int key_heads, heads, sigmoid_gate;
} DeltaNetArgs;

typedef struct {
  const Window *window;
  Columns q, k, v, index_q, index_k;
  const float *q_norm, *k_norm, *index_q_norm, *index_k_norm, *frequencies;
  float *queries, *index_queries, *index_history[MOST_TEXTS], *scores, *partials;
  unsigned short *index_keys[MOST_TEXTS];
  unsigned char *near[MOST_TEXTS], **far[MOST_TEXTS];  // `resident` cells on the device, and where the others are
  int *chosen;
  Activations out;
  float eps, scale, rope_gain;
  int kv_heads, resident, splits;
  int first_row, slab;  // the rows that this launch takes
} AttentionArgs;

typedef struct {
  const Window *window;
  Columns key, value;
  const float *query, *key_norm, *conv_norm, *conv;
  float *gated, *normed, *history[MOST_TEXTS], *residual;
  float eps;
  int width, streams, taps, dilation;
} NgramArgs;

typedef struct {
  const Window *window;
  const float *embedded, *states, *embedding_norm, *state_norm;
  float *carried[MOST_TEXTS];
  Activations out;
  float eps;
  int streams;
} JoinArgs;

// ---- Experts

// An expert and the (row, choice) pairs that want it. With a `source`, it must first be copied from there.
// If it `swaps`, the weights that it replaces go the other way. If it has `unread` - 1 as its number, it is on disk.
typedef struct { unsigned long long weights, source; int first, count; short shared, swaps; int unread; } Job;
typedef struct { int *count; Job *jobs; int *pairs; } Jobs;

// One layer's experts, and where each may be.
typedef struct {
  unsigned long long *table;             // every expert's address in the cache, or 0
  long long *homes;                      // and its place in the store, or -1
  unsigned long long store, pool_store;  // in RAM, as the GPU and the pool address it
  long long spare;                       // room in the store for experts that have no home, or 0 if all have one
  unsigned long long staging[2];         // where a long chunk puts the missing ones of each half
  unsigned long long expert_bytes;
  int index, first_expert;
} Layer;

typedef struct {
  const Window *window;
  Courier *courier;
  Layer layer;
  Columns logits, shared_logit;  // each in SPLITS partial sums; null if the choices are already made
  Activations x, pool_x;
  Jobs gpu, pool;
  int *choices, *wanted;         // [row][choice], and a long chunk's count of rows for each expert
  float *weights;
  unsigned char *from_pool;
  short *routing;                // [visit][row][choice], for the report
  const float *priority;
  const float *shares;           // how many of 0 to 32 misses take the link
  const int *victims;            // experts to evict, first first; -1 ends the queue
  int *victims_used;
  float *credit;                 // the fraction of a miss that the link is owed
  unsigned long long shared_expert;
  int job, float_input;
} RouteArgs;

typedef struct { const Window *window; Courier *courier; Layer layer; const int *wanted; int half, experts; } FetchArgs;

typedef struct { Matrix gate, up, down; } Ffn;

typedef struct {
  const Window *window;
  Courier *courier;
  Jobs work;
  Ffn ffns[2];  // routed, shared
  Activations x, hidden;
  float *out;
  unsigned char *scratch;  // a place for each block to put weights that have no slot
  int scratch_bytes, choices, most_jobs;
} ExpertArgs;

// ---- Sampling

typedef struct {
  const Window *window;
  Cursor *cursors;
  Columns logits;
  float *scores, *peaks, *masses;
  const int *seen;  // [slot][token]: twice the times it was generated, plus one if the prompt has it
  float logit_scale;
} SampleArgs;

// ---- Host only

// Rows as a file has them: in memory, or at `offset` in an open `file`.
typedef struct { const unsigned char *data; long long offset, row_bytes; int file, type, columns; } Table;

typedef struct { Mailbox *mailbox; Table table; unsigned char *out; long long rows; } RepackArgs;

typedef struct {
  Mailbox *mailbox;
  Jobs work;
  Table tables[3];       // a layer's gates, ups and downs
  long long strides[3];  // from one expert to the next
  Ffn ffn;
  int forget;            // whether the system's cache should let go of what has been read
} LoadArgs;
typedef struct { Table table; float *out; long long rows; } DequantizeArgs;

typedef struct {
  Mailbox *mailbox;
  Tokens tokens;
  Table table;
  float *out;
  const unsigned long long *multipliers, *sizes, *offsets;  // null if a token's id is its row
  int heads, heads_per_ngram, reset_token, ahead;
} ReadArgs;

typedef struct { void *kernel; const void *args; } Step;
typedef struct { const Step *steps; int count; } Steps;
typedef struct { Mailbox *mailbox; const Steps *jobs; } Client;  // a GPU that the pool serves
