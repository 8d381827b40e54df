// The header's promises, on the artifacts that tests/suite/c_api.rs writes.
#define _GNU_SOURCE
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zmlc.h>

#define MUST(test) ((test) ? (void)0 : (fprintf(stderr, "line %d: not %s\n", __LINE__, #test), exit(1)))
#define WORKS(call) outcome(__LINE__, call, 0, "")
#define FAILS(call, code, text) outcome(__LINE__, call, ZMLC_ERROR_##code, text)
#define LACKS(call, name) FAILS(call, ARGUMENT, "`" name "` is NULL")

enum { LEN = 2048 };
static const size_t DIMS[] = {LEN};
static const zmlc_shape ROW = {ZMLC_F32, 1, DIMS, LEN * sizeof(float)};
static _Alignas(64) float ones[LEN + 1];
extern char **environ;

static void outcome(int line, zmlc_error *error, uint32_t code, const char *text) {
  if (zmlc_error_code(error) != code || !strstr(zmlc_error_message(error), text)) {
    fprintf(stderr, "line %d: error %u: %s\n", line, zmlc_error_code(error), zmlc_error_message(error));
    exit(1);
  }
  zmlc_error_free(error);
}

static float last(zmlc_buffer *buffer) {
  float values[LEN];
  WORKS(zmlc_buffer_read(buffer, values, sizeof values));
  return values[LEN - 1];
}

// Adds its input to its output, which is in place.
static zmlc_error *accumulate(void *calls, const zmlc_op_call *call) {
  MUST(call->input_count == 1 && call->output_count == 1 && !strcmp(call->attributes, "[\"up\",2]"));
  const float *x = call->inputs[0].data;
  if (x[0] < 0) return zmlc_error_new("it is negative");
  for (size_t i = 0; i < call->inputs[0].shape.dims[0]; i++) ((float *)call->outputs[0].data)[i] += x[i];
  ++*(atomic_int *)calls;
  return NULL;
}

static void *steps(void *model) {
  zmlc_array array = {ROW, ones};
  zmlc_buffer *total, *next;
  WORKS(zmlc_buffer_upload(model, &array, &total));
  for (int step = 0; step < 20; step++) {
    // Aligned, and not.
    zmlc_array x = {ROW, ones + step % 2};
    zmlc_argument arguments[] = {{"total", NULL, total}, {"x", &x, NULL}};
    WORKS(zmlc_model_call(model, "add", arguments, 2, &next, 1));
    MUST(last(total) == step + 1 && last(next) == step + 2);
    zmlc_buffer_free(next);
    WORKS(zmlc_buffer_donate(total));
    WORKS(zmlc_model_call(model, "add", arguments, 2, &next, 1));
    FAILS(zmlc_model_call(model, "add", arguments, 2, &next, 1), ARGUMENT, "was donated");
    zmlc_buffer_free(total);
    total = next;
  }
  MUST(last(total) == 21);
  zmlc_buffer_free(total);
  return NULL;
}

static void wrong_calls(const zmlc_model *model) {
  zmlc_array x = {ROW, ones};
  zmlc_buffer *total, *out = NULL;
  WORKS(zmlc_buffer_upload(model, &x, &total));
  LACKS(zmlc_buffer_donate(NULL), "buffer");
  WORKS(zmlc_buffer_donate(total));
  zmlc_argument both[] = {{NULL, &x, NULL}, {NULL, NULL, total}};
#define CALL zmlc_model_call(model, "add", both, 2, &out, 1)
  LACKS(zmlc_model_call(NULL, "add", both, 2, &out, 1), "model");
  LACKS(zmlc_model_call(model, NULL, both, 2, &out, 1), "entry");
  LACKS(zmlc_model_call(model, "add", NULL, 2, &out, 1), "arguments");
  LACKS(zmlc_model_call(model, "add", both, 2, NULL, 1), "results");
  FAILS(zmlc_model_call(model, "ad", both, 2, &out, 1), ARGUMENT, "no entry `ad`");
  FAILS(zmlc_model_call(model, "\xff", both, 2, &out, 1), ARGUMENT, "not UTF-8");
  FAILS(zmlc_model_call(model, "add", both, 1, &out, 1), ARGUMENT, "`total` was not given");
  FAILS(zmlc_model_call(model, "add", both, SIZE_MAX, &out, 1), ARGUMENT, "cannot have");
  FAILS(zmlc_model_call(model, "add", both, 2, &out, 0), ARGUMENT, "1 output(s), but `result_count` is 0");
  x.shape.size--, FAILS(CALL, ARGUMENT, "argument 0: f32[2048] has 8192 bytes, but its `size` is 8191"), x.shape = ROW;
  x.shape.dtype = 0, FAILS(CALL, ARGUMENT, "no dtype 0"), x.shape = ROW;
  x.shape.dtype = ZMLC_I32, FAILS(CALL, ARGUMENT, "i32[2048]"), x.shape = ROW;
  x.shape.rank = SIZE_MAX, FAILS(CALL, ARGUMENT, "axes"), x.shape = ROW;
  x.shape.dims = (size_t[]){SIZE_MAX / 2}, FAILS(CALL, ARGUMENT, "argument 0"), x.shape = ROW;
  x.shape.dims = NULL, LACKS(CALL, "dims"), x.shape = ROW;
  x.data = NULL, LACKS(CALL, "data"), x.data = ones;
  both[0].name = "y", FAILS(CALL, ARGUMENT, "no input `y`"), both[0].name = NULL;
  both[0].buffer = total, FAILS(CALL, ARGUMENT, "must be NULL");
  both[0].array = NULL, FAILS(CALL, ARGUMENT, "is in use"), both[0] = (zmlc_argument){NULL, &x, NULL};
  // None of those took the buffer, or wrote a result.
  MUST(last(total) == 1 && !out);
  FAILS(zmlc_buffer_read(total, ones, 4), ARGUMENT, "`size` is 4");
  LACKS(zmlc_buffer_read(total, NULL, ROW.size), "data");
  LACKS(zmlc_buffer_shape(total, NULL), "out");
  ones[0] = -1, FAILS(CALL, RUN, "`test.accumulate` failed: it is negative"), ones[0] = 1;
  zmlc_buffer_free(total);
}

static void keep(void *room, const char *message) { snprintf(room, 200, "%s", message); }

static void calls(const zmlc_platform *platform) {
  static char bytes[1 << 20], warning[200];
  FILE *file = fopen("add.zmlc", "rb");
  size_t size = fread(bytes, 1, sizeof bytes, file), count;
  fclose(file);
  zmlc_artifact *artifact;
  FAILS(zmlc_artifact_open("absent.zmlc", &artifact), FILE, "absent.zmlc");
  FAILS(zmlc_artifact_from_memory(bytes, size / 2, &artifact), FILE, "damaged");
  LACKS(zmlc_artifact_open(NULL, &artifact), "path");
  LACKS(zmlc_artifact_from_memory(NULL, size, &artifact), "data");
  LACKS(zmlc_artifact_from_memory(bytes, size, NULL), "out");
  WORKS(zmlc_artifact_from_memory(bytes, size, &artifact));
  memset(bytes, 0, size);
  const zmlc_entry *entries;
  WORKS(zmlc_artifact_entries(artifact, &entries, &count));
  const zmlc_parameter *inputs = entries->signatures->inputs;
  MUST(count == 1 && !inputs[0].donated && inputs[1].donated && inputs[1].shape.size == ROW.size);

  atomic_int called = 0;
  zmlc_load_options *options;
  zmlc_model *model, *other;
  WORKS(zmlc_load_options_new(&options));
  LACKS(zmlc_load_options_bind_op(options, "test.accumulate", 2, 1, NULL, NULL), "op");
  WORKS(zmlc_load_options_bind_op(options, "test.accumulate", 2, 1, accumulate, &called));
  WORKS(zmlc_model_load(artifact, platform, options, &model));
  WORKS(zmlc_load_options_set_strict(options, true));
  WORKS(zmlc_model_load(artifact, platform, options, &other));
  FAILS(zmlc_model_preload(other, "add"), FILE, "strict");
  WORKS(zmlc_load_options_set_device(options, 9));
  FAILS(zmlc_model_load(artifact, platform, options, &other), ARGUMENT, "no device 9");
  zmlc_model_free(other), zmlc_load_options_free(options), zmlc_artifact_free(artifact);

  zmlc_set_warning_handler(keep, warning);
  WORKS(zmlc_model_preload(model, "add"));
  MUST(strstr(warning, "is being compiled"));
  pthread_t threads[3];
  for (int i = 0; i < 3; i++) pthread_create(&threads[i], NULL, steps, model);
  for (int i = 0; i < 3; i++) pthread_join(threads[i], NULL);
  MUST(called == 120);
  wrong_calls(model);
  zmlc_generator *generator;
  FAILS(zmlc_generator_new(model, &generator), ARGUMENT, "not a text generator");
  zmlc_model_free(model);
}

static zmlc_model *load(const zmlc_platform *platform, const char *path) {
  zmlc_artifact *artifact;
  zmlc_model *model;
  WORKS(zmlc_artifact_open(path, &artifact));
  WORKS(zmlc_model_load(artifact, platform, NULL, &model));
  zmlc_artifact_free(artifact);
  return model;
}

// A model is its own best draft. With it or without, the tokens and their probabilities are the same.
static void speculation(const zmlc_model *llama, const zmlc_generator *draft) {
  zmlc_generator *generator;
  zmlc_generate_options *options;
  zmlc_stream *streams[2];
  const char *piece;
  size_t size;
  FAILS(zmlc_generator_new_with(llama, NULL, 1, &generator), ARGUMENT, "cache");
  WORKS(zmlc_generator_new_with(llama, draft, 1 << 24, &generator));
  WORKS(zmlc_generate_options_new(&options));
  WORKS(zmlc_generate_options_set_max_tokens(options, 12));
  WORKS(zmlc_generate_options_set_log_probs(options));
  for (int i = 0; i < 2; i++) {
    WORKS(zmlc_generate_options_set_speculate(options, i));
    WORKS(zmlc_generator_generate(generator, "the cat", options, &streams[i]));
    while (WORKS(zmlc_stream_next(streams[i], &piece, &size)), piece) continue;
    MUST(zmlc_stream_token_count(streams[i]) == 12);
  }
  uint32_t ids[2];
  float log_probs[2];
  for (size_t at = 0; at < 12; at++) {
    for (int i = 0; i < 2; i++) WORKS(zmlc_stream_token(streams[i], at, &ids[i], &log_probs[i]));
    MUST(ids[0] == ids[1] && log_probs[0] == log_probs[1] && log_probs[0] < 0);
  }
  FAILS(zmlc_stream_token(streams[0], 12, ids, log_probs), ARGUMENT, "no token 12");
  zmlc_stream_free(streams[0]), zmlc_stream_free(streams[1]);
  zmlc_generate_options_free(options), zmlc_generator_free(generator);
}

// Prints what the suite compares with Rust's: a sampled text, and a vector.
static void text(const zmlc_platform *platform) {
  zmlc_model *llama = load(platform, "llama.zmlc"), *bert = load(platform, "bert.zmlc");
  zmlc_generator *generator;
  zmlc_generate_options *options;
  zmlc_stream *stream;
  WORKS(zmlc_generator_new(llama, &generator));
  speculation(llama, generator);
  WORKS(zmlc_generate_options_new(&options));
  FAILS(zmlc_generate_options_set_number(options, "heat", 1), ARGUMENT, "no option `heat`");
  FAILS(zmlc_generate_options_set_json_schema(options, "{"), ARGUMENT, "not JSON");
  WORKS(zmlc_generate_options_set_number(options, "temperature", NAN));
  FAILS(zmlc_generator_generate(generator, "the", options, &stream), ARGUMENT, "temperature");
  LACKS(zmlc_generator_chat(generator, &(zmlc_message){"user", NULL}, 1, NULL, &stream), "content");
  WORKS(zmlc_generate_options_set_number(options, "temperature", 0.9));
  WORKS(zmlc_generate_options_set_top_k(options, 20));
  WORKS(zmlc_generate_options_set_seed(options, 7));
  WORKS(zmlc_generate_options_set_max_tokens(options, 12));
  WORKS(zmlc_generate_options_add_stop(options, "zzz"));
  WORKS(zmlc_generate_options_set_json_schema(options, "{\"type\": \"array\", \"items\": {\"type\": \"integer\"}}"));
  WORKS(zmlc_generator_generate(generator, "the cat", options, &stream));
  zmlc_generate_options_free(options), zmlc_generator_free(generator), zmlc_model_free(llama);
  const char *piece;
  size_t size, dimension;
  MUST(!zmlc_stream_finish(stream));
  LACKS(zmlc_stream_next(stream, &piece, NULL), "size");
  while (WORKS(zmlc_stream_next(stream, &piece, &size)), piece) MUST(fwrite(piece, 1, size, stdout) && !piece[size]);
  MUST(zmlc_stream_finish(stream));
  zmlc_stream_free(stream);

  zmlc_embedder *embedder;
  const char *texts[] = {"the dog", "the cat"};
  float vectors[2 * 80];
  WORKS(zmlc_embedder_new(bert, &dimension, &embedder));
  MUST(dimension == 80);
  FAILS(zmlc_embedder_embed(embedder, texts, 2, vectors, dimension), ARGUMENT, "`float_count`");
  WORKS(zmlc_embedder_embed(embedder, texts, 2, vectors, 2 * dimension));
  printf("\n%.4f\n", vectors[2 * dimension - 1]);
  zmlc_embedder_free(embedder), zmlc_model_free(bert);
}

static void *read_environment(void *is_done) {
  while (!*(atomic_bool *)is_done) MUST(getenv("ZMLC_HOME") && !getenv("ZMLC_NOTHING"));
  return NULL;
}

int main(void) {
  for (int i = 0; i <= LEN; i++) ones[i] = 1;
  MUST(!strcmp(zmlc_dtype_name(ZMLC_BF16), "bf16") && !zmlc_dtype_name(0) && *zmlc_version());
  zmlc_platform *platform;
  FAILS(zmlc_platform_new("abacus", 0, &platform), ARGUMENT, "abacus");
  FAILS(zmlc_platform_new("rocm", 0, &platform), PLATFORM, "rocm");

  char **table = environ;
  atomic_bool is_done = false;
  pthread_t reader;
  pthread_create(&reader, NULL, read_environment, &is_done);
  WORKS(zmlc_platform_new("cpu", 3, &platform));
  is_done = true;
  pthread_join(reader, NULL);
  MUST(environ == table && !getenv("PJRT_NPROC"));

  calls(platform), text(platform);
  zmlc_platform_free(platform), zmlc_platform_free(NULL), zmlc_error_free(NULL);
}
