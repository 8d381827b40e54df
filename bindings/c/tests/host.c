// A host that loads the library twice, forks while it is busy, and uses it while exiting.
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
#include <zmlc.h>

#define MUST(test) ((test) ? (void)0 : (fprintf(stderr, "line %d: not %s\n", __LINE__, #test), _exit(1)))
#define ZMLC(name) ((typeof(&zmlc_##name))dlsym(library, "zmlc_" #name))
#define WORKS(call) works(__LINE__, call)

static void *library;
static zmlc_model *llama, *add;
static typeof(&zmlc_model_call) model_call;
static typeof(&zmlc_buffer_free) buffer_free;
static atomic_bool is_done;

static void works(int line, zmlc_error *error) {
  if (error) fprintf(stderr, "line %d: %s\n", line, ZMLC(error_message)(error)), _exit(1);
}

static zmlc_model *load(const char *path) {
  zmlc_platform *platform;
  zmlc_artifact *artifact;
  zmlc_model *model;
  WORKS(ZMLC(platform_new)("cpu", 0, &platform));
  WORKS(ZMLC(artifact_open)(path, &artifact));
  WORKS(ZMLC(model_load)(artifact, platform, NULL, &model));
  ZMLC(artifact_free)(artifact), ZMLC(platform_free)(platform);
  return model;
}

static void chat_and_free(void) {
  zmlc_generator *generator;
  zmlc_generate_options *options;
  zmlc_stream *stream;
  const char *piece;
  size_t size;
  WORKS(ZMLC(generator_new)(llama, &generator));
  WORKS(ZMLC(generate_options_new)(&options));
  WORKS(ZMLC(generate_options_set_max_tokens)(options, 4));
  WORKS(ZMLC(generator_chat)(generator, &(zmlc_message){"user", "hat"}, 1, options, &stream));
  while (WORKS(ZMLC(stream_next)(stream, &piece, &size)), piece) fwrite(piece, 1, size, stdout);
  puts("");
  ZMLC(stream_free)(stream), ZMLC(generate_options_free)(options), ZMLC(generator_free)(generator);
  ZMLC(model_free)(llama);
}

static zmlc_error *call(void) {
  zmlc_array x = {{ZMLC_F32, 1, (size_t[]){4}, 16}, (float[]){1, 2, 3, 4}};
  zmlc_buffer *result = NULL;
  zmlc_error *error = model_call(add, "main", &(zmlc_argument){.array = &x}, 1, &result, 1);
  buffer_free(result);
  return error;
}

static void *keep_calling(void *unused) {
  while (!is_done) WORKS(call());
  return unused;
}

static void fork_during_calls(void) {
  add = load("add.zmlc"), model_call = ZMLC(model_call), buffer_free = ZMLC(buffer_free);
  typeof(&zmlc_error_code) error_code = ZMLC(error_code);
  pthread_t threads[2];
  // The first forks meet the program being loaded.
  for (int i = 0; i < 2; i++) pthread_create(&threads[i], NULL, keep_calling, NULL);
  for (int i = 0, status; i < 200; i++) {
    pid_t child = fork();
    // The alarm turns a hang into a failure.
    if (!child) alarm(60), _exit(error_code(call()) != ZMLC_ERROR_PLATFORM);
    MUST(waitpid(child, &status, 0) == child && !status);
  }
  is_done = true;
  for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
}

int main(int count, char **arguments) {
  MUST(count == 2 && (library = dlopen(arguments[1], RTLD_NOW)));
  llama = load("llama.zmlc"), chat_and_free();
  MUST(!dlclose(library));
  // It takes the library's place, should that have been given up.
  MUST(malloc(64 << 20) && (library = dlopen(arguments[1], RTLD_NOW)));
  llama = load("llama.zmlc"), chat_and_free();
  fork_during_calls();
  llama = load("llama.zmlc");
  return atexit(chat_and_free);
}
