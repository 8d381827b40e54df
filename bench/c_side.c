// Makes CALLS calls from C, after a warm-up, and prints the bytes by which memory grew.
// Usage: c_side MODEL.zmlc CALLS
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <zmlc.h>

static void check(zmlc_error *error) {
  if (error) fprintf(stderr, "%s\n", zmlc_error_message(error)), exit(1);
}

static long resident(void) {
  long pages;
  FILE *file = fopen("/proc/self/statm", "r");
  if (!file || fscanf(file, "%*d %ld", &pages) != 1) exit(1);
  fclose(file);
  return pages * sysconf(_SC_PAGESIZE);
}

int main(int count, char **words) {
  if (count != 3) return 2;
  zmlc_artifact *artifact;
  zmlc_platform *platform;
  zmlc_model *model;
  const zmlc_entry *entry;
  size_t entries;
  check(zmlc_artifact_open(words[1], &artifact));
  check(zmlc_artifact_entries(artifact, &entry, &entries));
  check(zmlc_platform_new("cpu", 0, &platform));
  check(zmlc_model_load(artifact, platform, NULL, &model));

  zmlc_shape shape = entry->signatures->inputs->shape;
  void *data = calloc(shape.size, 1);
  zmlc_argument argument = {.array = &(zmlc_array){shape, data}};
  long calls = atol(words[2]), before = 0;
  for (long call = -calls / 10; call < calls; call++) {
    if (call == 0) before = resident();
    zmlc_buffer *result;
    check(zmlc_model_call(model, entry->name, &argument, 1, &result, 1));
    check(zmlc_buffer_read(result, data, shape.size));
    zmlc_buffer_free(result);
  }
  printf("%ld\n", resident() - before);
}
