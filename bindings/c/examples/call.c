// Lists an artifact's entries, then calls the first on inputs that count from 0 and prints its floats.
// If the program has the custom op "example.scale", a function here serves it.
// Usage: call FILE.zmlc
#include <stdio.h>
#include <stdlib.h>
#include <zmlc.h>

static void check(zmlc_error *error) {
  if (error) {
    fprintf(stderr, "error: %s\n", zmlc_error_message(error));
    zmlc_error_free(error);
    exit(1);
  }
}

// Multiplies its input by its attribute, which is one number.
static zmlc_error *scale(void *user_data, const zmlc_op_call *call) {
  (void)user_data;
  if (call->input_count != 1 || call->output_count != 1) return zmlc_error_new("it has one input and one output");
  zmlc_shape from = call->inputs[0].shape, to = call->outputs[0].shape;
  if (from.dtype != ZMLC_F32 || to.dtype != ZMLC_F32 || from.size != to.size) return zmlc_error_new("it maps floats");

  const float *x = call->inputs[0].data, factor = strtof(call->attributes, NULL);
  float *y = call->outputs[0].data;
  for (size_t i = 0; i < from.size / sizeof(float); i++) y[i] = x[i] * factor;
  return NULL;
}

static void describe(const char *role, const zmlc_parameter *all, size_t count) {
  for (const zmlc_parameter *it = all; it < all + count; it++) {
    printf("  %s %s: %s[", role, it->name, zmlc_dtype_name(it->shape.dtype));
    for (size_t axis = 0; axis < it->shape.rank; axis++) printf("%s%zu", axis ? ", " : "", it->shape.dims[axis]);
    puts("]");
  }
}

static void call(const zmlc_model *model, const char *entry, const zmlc_signature *signature) {
  size_t inputs = signature->input_count, outputs = signature->output_count;
  zmlc_array *arrays = calloc(inputs, sizeof *arrays);
  zmlc_argument *arguments = calloc(inputs, sizeof *arguments);
  for (size_t i = 0; i < inputs; i++) {
    zmlc_shape shape = signature->inputs[i].shape;
    float *data = calloc(shape.size, 1);
    for (size_t at = 0; shape.dtype == ZMLC_F32 && at < shape.size / sizeof(float); at++) data[at] = (float)at;
    arrays[i] = (zmlc_array){.shape = shape, .data = data};
    arguments[i] = (zmlc_argument){.name = signature->inputs[i].name, .array = &arrays[i]};
  }

  zmlc_buffer **results = calloc(outputs, sizeof *results);
  check(zmlc_model_call(model, entry, arguments, inputs, results, outputs));
  for (size_t i = 0; i < outputs; i++) {
    zmlc_shape shape;
    check(zmlc_buffer_shape(results[i], &shape));
    float *values = malloc(shape.size);
    check(zmlc_buffer_read(results[i], values, shape.size));
    printf("%s =", signature->outputs[i].name);
    for (size_t at = 0; shape.dtype == ZMLC_F32 && at < shape.size / sizeof(float) && at < 8; at++) printf(" %g", values[at]);
    puts("");
    free(values);
    zmlc_buffer_free(results[i]);
  }

  for (size_t i = 0; i < inputs; i++) free((void *)arrays[i].data);
  free(results), free(arguments), free(arrays);
}

int main(int count, char **words) {
  if (count != 2) return fputs("usage: call FILE.zmlc\n", stderr), 2;
  zmlc_artifact *artifact;
  check(zmlc_artifact_open(words[1], &artifact));

  const zmlc_entry *entries;
  size_t entry_count;
  check(zmlc_artifact_entries(artifact, &entries, &entry_count));
  for (const zmlc_entry *entry = entries; entry < entries + entry_count; entry++) {
    for (const zmlc_signature *it = entry->signatures; it < entry->signatures + entry->signature_count; it++) {
      puts(entry->name);
      describe("input", it->inputs, it->input_count);
      describe("output", it->outputs, it->output_count);
    }
  }

  zmlc_platform *platform;
  zmlc_load_options *options;
  zmlc_model *model;
  check(zmlc_platform_new(NULL, 0, &platform));
  check(zmlc_load_options_new(&options));
  check(zmlc_load_options_bind_op(options, "example.scale", 1, 0, scale, NULL));
  check(zmlc_model_load(artifact, platform, options, &model));
  call(model, entries[0].name, &entries[0].signatures[0]);

  zmlc_model_free(model);
  zmlc_load_options_free(options);
  zmlc_platform_free(platform);
  zmlc_artifact_free(artifact);
  return 0;
}
