// zmlc's C API. `make bindings` writes this file from bindings/c/src.
//
// Errors. A function that can fail returns NULL, or an error that the caller frees with
// zmlc_error_free. It writes its results only on success. A pointer must not be NULL unless its
// description says so or its count is 0; if it is, that is an error too.
//
// Ownership. The caller frees each handle once, with its own _free, which ignores NULL. A handle
// keeps alive what it needs, so they can be freed in any order. What the caller passes is read only
// during the call, unless its description says otherwise. Text is UTF-8.
//
// Threads. Any number of threads may use a handle at once through a pointer to const. A function
// that takes another pointer to it must have it alone.

#ifndef ZMLC_H
#define ZMLC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// One byte, which is 0 or 1.
#define ZMLC_BOOL 1

// A signed 4-bit integer, in a byte of its own.
#define ZMLC_I4 2

// int8_t.
#define ZMLC_I8 3

// int16_t.
#define ZMLC_I16 4

// int32_t.
#define ZMLC_I32 5

// int64_t.
#define ZMLC_I64 6

// An unsigned 4-bit integer, in a byte of its own.
#define ZMLC_U4 7

// uint8_t.
#define ZMLC_U8 8

// uint16_t.
#define ZMLC_U16 9

// uint32_t.
#define ZMLC_U32 10

// uint64_t.
#define ZMLC_U64 11

// An 8-bit float with 4 exponent bits and no infinities.
#define ZMLC_F8E4M3FN 12

// An 8-bit float with 5 exponent bits.
#define ZMLC_F8E5M2 13

// An IEEE half-precision float.
#define ZMLC_F16 14

// The upper half of a float.
#define ZMLC_BF16 15

// float.
#define ZMLC_F32 16

// double.
#define ZMLC_F64 17

// A pair of floats.
#define ZMLC_COMPLEX64 18

// A pair of doubles.
#define ZMLC_COMPLEX128 19

// A null pointer, a wrong size, name or shape, or a value that the model refuses.
#define ZMLC_ERROR_ARGUMENT 1

// A file that cannot be read, is damaged, or does not suit this release or this machine.
#define ZMLC_ERROR_FILE 2

// A plugin or a device that is missing or cannot be used.
#define ZMLC_ERROR_PLATFORM 3

// A program that failed as it was compiled or ran.
#define ZMLC_ERROR_RUN 4

// A fault in zmlc itself.
#define ZMLC_ERROR_INTERNAL 5

// A compiled model, as a file holds it.
typedef struct zmlc_artifact zmlc_artifact;

// An array on a device. It never changes, unless it is given to zmlc_buffer_donate.
typedef struct zmlc_buffer zmlc_buffer;

// A text embedding model.
typedef struct zmlc_embedder zmlc_embedder;

// What went wrong.
typedef struct zmlc_error zmlc_error;

// How to choose tokens, and when to stop. The default is greedy.
typedef struct zmlc_generate_options zmlc_generate_options;

// A language model.
typedef struct zmlc_generator zmlc_generator;

// How to load a model.
typedef struct zmlc_load_options zmlc_load_options;

// An artifact on a platform. Each program loads when it is first needed, and all share the weights.
typedef struct zmlc_model zmlc_model;

// A plugin's devices and threads. Models should share one.
typedef struct zmlc_platform zmlc_platform;

// One text in the making.
typedef struct zmlc_stream zmlc_stream;

// The type of an array, whose elements lie in row-major order.
typedef struct zmlc_shape {
  // ZMLC_F32 or another dtype.
  uint32_t dtype;
  // The number of axes.
  size_t rank;
  // Their sizes.
  const size_t *dims;
  // The bytes in all the elements. Where the caller gives it, it is checked against the rest.
  size_t size;
} zmlc_shape;

// An array in the host's memory.
typedef struct zmlc_array {
  // Its type.
  struct zmlc_shape shape;
  // Its elements.
  const void *data;
} zmlc_array;

// An input or an output.
typedef struct zmlc_parameter {
  // Its name.
  const char *name;
  // Its type.
  struct zmlc_shape shape;
  // Whether a call consumes the buffer that is given for this input.
  bool donated;
} zmlc_parameter;

// What one of an entry's programs takes and gives.
typedef struct zmlc_signature {
  // Its inputs, without the weights.
  const struct zmlc_parameter *inputs;
  // How many there are.
  size_t input_count;
  // Its outputs.
  const struct zmlc_parameter *outputs;
  // How many there are.
  size_t output_count;
} zmlc_signature;

// Something to call.
typedef struct zmlc_entry {
  // Its name.
  const char *name;
  // One for each combination of sizes that it was compiled for.
  const struct zmlc_signature *signatures;
  // How many there are: at least one.
  size_t signature_count;
} zmlc_entry;

// One input of a call. It has either an array or a buffer, and the other is NULL.
typedef struct zmlc_argument {
  // The input's name, or NULL for the input at this argument's own position.
  const char *name;
  // The CPU reads it where it lies if it is aligned to 64 bytes.
  const struct zmlc_array *array;
  // A donated input gets a copy of it, unless it was given to zmlc_buffer_donate.
  const struct zmlc_buffer *buffer;
} zmlc_argument;

// An array for a custom op to fill. It starts as zeros or, if it is in place, as its old values.
typedef struct zmlc_output {
  // Its type.
  struct zmlc_shape shape;
  // Its elements.
  void *data;
} zmlc_output;

// One call of a custom op. All of it lives only until the op returns.
typedef struct zmlc_op_call {
  // The inputs, whose number and types the op should check.
  const struct zmlc_array *inputs;
  // How many there are.
  size_t input_count;
  // The outputs, likewise.
  const struct zmlc_output *outputs;
  // How many there are.
  size_t output_count;
  // The attributes that the call was traced with, as JSON.
  const char *attributes;
} zmlc_op_call;

// A custom op on the CPU. It returns NULL, or an error from zmlc_error_new, which zmlc frees.
// It may run on several threads at once, and must not throw, jump out, or wait for a call on its platform.
typedef struct zmlc_error *(*zmlc_op)(void *user_data, const struct zmlc_op_call *call);

// One turn of a conversation.
typedef struct zmlc_message {
  // "system", "user" or "assistant".
  const char *role;
  // It stays text, even if it spells a special token.
  const char *content;
} zmlc_message;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// A dtype's name, such as "f32", or NULL if there is no such dtype. It is never freed.
const char *zmlc_dtype_name(uint32_t dtype);

// Copies an array to the model's device.
struct zmlc_error *zmlc_buffer_upload(const struct zmlc_model *model,
                                      const struct zmlc_array *array,
                                      struct zmlc_buffer **out);

// Its `dims` live as long as the buffer.
struct zmlc_error *zmlc_buffer_shape(const struct zmlc_buffer *buffer, struct zmlc_shape *out);

// Copies the elements to `data`. `size` must be that of the buffer's shape.
struct zmlc_error *zmlc_buffer_read(const struct zmlc_buffer *buffer, void *data, size_t size);

// Lets a call take the buffer's memory for a donated input, which saves a copy. The buffer is empty once that call's
// program has started, and the caller still frees it. A call whose arguments are refused takes nothing.
struct zmlc_error *zmlc_buffer_donate(struct zmlc_buffer *buffer);

// Frees a buffer, whether or not it was donated.
void zmlc_buffer_free(struct zmlc_buffer *buffer);

// Maps a file. It may be replaced by a rename, but must not be rewritten in place while anything made from it lives.
struct zmlc_error *zmlc_artifact_open(const char *path,
                                      struct zmlc_artifact **out);

// Opens a copy of a file's bytes.
struct zmlc_error *zmlc_artifact_from_memory(const void *data,
                                             size_t size,
                                             struct zmlc_artifact **out);

// Lists the entries. The list, and all that it points to, lives as long as the artifact.
struct zmlc_error *zmlc_artifact_entries(const struct zmlc_artifact *artifact,
                                         const struct zmlc_entry **entries,
                                         size_t *count);

// Frees an artifact.
void zmlc_artifact_free(struct zmlc_artifact *artifact);

// The library's version, such as "0.1.0". It is never freed.
const char *zmlc_version(void);

// An error of the caller's own, for a custom op to return. A NULL message is an empty one.
struct zmlc_error *zmlc_error_new(const char *message);

// One of the ZMLC_ERROR_ values, or 0 for NULL. Later releases may add more.
uint32_t zmlc_error_code(const struct zmlc_error *error);

// It lives as long as the error, and is empty for NULL.
const char *zmlc_error_message(const struct zmlc_error *error);

// Frees an error.
void zmlc_error_free(struct zmlc_error *error);

// Has `handler` called with each warning, on any thread, and keeps `user_data` for it. It must not call zmlc.
// With NULL, as at first, warnings go to standard error.
void zmlc_set_warning_handler(void (*handler)(void *user_data, const char *message),
                              void *user_data);

// `kind` is "cpu", "cuda", "rocm" or "tpu", or NULL for the best there is. With 0 `threads`, the CPU takes all its cores.
// No other thread may call setenv meanwhile.
struct zmlc_error *zmlc_platform_new(const char *kind,
                                     size_t threads,
                                     struct zmlc_platform **out);

// Frees a platform.
void zmlc_platform_free(struct zmlc_platform *platform);

// The defaults.
struct zmlc_error *zmlc_load_options_new(struct zmlc_load_options **out);

// Refuses a program that has no native code for this machine, instead of compiling it.
struct zmlc_error *zmlc_load_options_set_strict(struct zmlc_load_options *options, bool strict);

// Runs on this device of the platform, instead of device 0.
struct zmlc_error *zmlc_load_options_set_device(struct zmlc_load_options *options, size_t device);

// Makes the model's random operators repeatable.
struct zmlc_error *zmlc_load_options_set_seed(struct zmlc_load_options *options, uint64_t seed);

// Frees them.
void zmlc_load_options_free(struct zmlc_load_options *options);

// `options` may be NULL.
struct zmlc_error *zmlc_model_load(const struct zmlc_artifact *artifact,
                                   const struct zmlc_platform *platform,
                                   const struct zmlc_load_options *options,
                                   struct zmlc_model **out);

// Loads all of an entry's programs now, so that no call has to.
struct zmlc_error *zmlc_model_preload(const struct zmlc_model *model, const char *entry);

// Runs the program that has the arguments' shapes, padding or splitting them if the artifact allows that, and waits for it.
// `results` gets a new buffer for each output in the signature's order, and `result_count` must be their number.
struct zmlc_error *zmlc_model_call(const struct zmlc_model *model,
                                   const char *entry,
                                   const struct zmlc_argument *arguments,
                                   size_t argument_count,
                                   struct zmlc_buffer **results,
                                   size_t result_count);

// Frees a model.
void zmlc_model_free(struct zmlc_model *model);

// Has `op` serve the op that was traced with this name and version. Bit i of `in_place` is set if output i is in place.
// `user_data` may be NULL, and must outlive all that is loaded with these options.
struct zmlc_error *zmlc_load_options_bind_op(struct zmlc_load_options *options,
                                             const char *name,
                                             uint32_t version,
                                             uint64_t in_place,
                                             zmlc_op op,
                                             void *user_data);

// Fails if the model is no text generator.
struct zmlc_error *zmlc_generator_new(const struct zmlc_model *model, struct zmlc_generator **out);

// Likewise with a `draft`, which is a smaller model with the same tokens, and with the most bytes for the cache.
// NULL and 0 choose the defaults. The draft may be freed at once.
struct zmlc_error *zmlc_generator_new_with(const struct zmlc_model *model,
                                           const struct zmlc_generator *draft,
                                           uint64_t cache_memory,
                                           struct zmlc_generator **out);

// Frees a generator.
void zmlc_generator_free(struct zmlc_generator *generator);

// The defaults.
struct zmlc_error *zmlc_generate_options_new(struct zmlc_generate_options **out);

// Stops after this many tokens.
struct zmlc_error *zmlc_generate_options_set_max_tokens(struct zmlc_generate_options *options,
                                                        size_t count);

// Samples among only the best tokens.
struct zmlc_error *zmlc_generate_options_set_top_k(struct zmlc_generate_options *options,
                                                   size_t count);

// Makes sampling repeatable.
struct zmlc_error *zmlc_generate_options_set_seed(struct zmlc_generate_options *options,
                                                  uint64_t seed);

// Whether steps also check guesses of later tokens, which changes only the speed. By default they do while that pays.
struct zmlc_error *zmlc_generate_options_set_speculate(struct zmlc_generate_options *options,
                                                       bool speculates);

// Has `zmlc_stream_token` report log-probabilities.
struct zmlc_error *zmlc_generate_options_set_log_probs(struct zmlc_generate_options *options);

// `name` is "temperature", "top_p", "min_p", "repetition_penalty", "frequency_penalty" or "presence_penalty".
// The value is checked when a stream starts.
struct zmlc_error *zmlc_generate_options_set_number(struct zmlc_generate_options *options,
                                                    const char *name,
                                                    double value);

// Stops just before this text. There may be several.
struct zmlc_error *zmlc_generate_options_add_stop(struct zmlc_generate_options *options,
                                                  const char *stop);

// Writes JSON that fits this schema.
struct zmlc_error *zmlc_generate_options_set_json_schema(struct zmlc_generate_options *options,
                                                         const char *schema);

// Frees them.
void zmlc_generate_options_free(struct zmlc_generate_options *options);

// Starts to continue a text. `options` may be NULL.
struct zmlc_error *zmlc_generator_generate(const struct zmlc_generator *generator,
                                           const char *prompt,
                                           const struct zmlc_generate_options *options,
                                           struct zmlc_stream **out);

// Starts to answer a conversation, through the model's chat template. `options` may be NULL.
struct zmlc_error *zmlc_generator_chat(const struct zmlc_generator *generator,
                                       const struct zmlc_message *messages,
                                       size_t message_count,
                                       const struct zmlc_generate_options *options,
                                       struct zmlc_stream **out);

// Runs the model until it has more text, or sets `piece` to NULL at the end. No piece splits a character.
// It has `size` bytes and then a NUL, and lives until the stream's next use.
struct zmlc_error *zmlc_stream_next(struct zmlc_stream *stream,
                                    const char **piece,
                                    size_t *size);

// The number of new tokens in the pieces so far. It is 0 for a NULL stream.
size_t zmlc_stream_token_count(const struct zmlc_stream *stream);

// One of those tokens, and the logarithm of its probability. That is NaN unless the options asked for it.
struct zmlc_error *zmlc_stream_token(const struct zmlc_stream *stream,
                                     size_t index,
                                     uint32_t *id,
                                     float *log_prob);

// Why it ended: "stop_token", "stop_string", "max_tokens", "context_full" or "failed".
// It is NULL until then, and for a NULL stream. It is never freed.
const char *zmlc_stream_finish(const struct zmlc_stream *stream);

// Frees a stream, whether or not it has ended.
void zmlc_stream_free(struct zmlc_stream *stream);

// Fails if the model is no text embedding model. `dimension` gets the floats in one text's vector.
struct zmlc_error *zmlc_embedder_new(const struct zmlc_model *model,
                                     size_t *dimension,
                                     struct zmlc_embedder **out);

// Writes one vector after another. `float_count` must be `text_count` times the dimension.
struct zmlc_error *zmlc_embedder_embed(const struct zmlc_embedder *embedder,
                                       const char *const *texts,
                                       size_t text_count,
                                       float *vectors,
                                       size_t float_count);

// Frees an embedder.
void zmlc_embedder_free(struct zmlc_embedder *embedder);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* ZMLC_H */
