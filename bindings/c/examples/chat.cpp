// Streams a language model's answer to one question.
// Usage: chat FILE.zmlc QUESTION [MAX_TOKENS]
#include <zmlc.h>

#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

namespace {

void check(zmlc_error *raw) {
  std::unique_ptr<zmlc_error, decltype(&zmlc_error_free)> error(raw, zmlc_error_free);
  if (error) throw std::runtime_error(zmlc_error_message(raw));
}

// Owns the handle that `make` writes to its last parameter.
template <typename Handle, typename Make, typename... Arguments>
auto own(void (*free)(Handle *), Make make, Arguments... arguments) {
  Handle *handle = nullptr;
  check(make(arguments..., &handle));
  return std::unique_ptr<Handle, decltype(free)>(handle, free);
}

void answer(const char *path, const char *question, size_t max_tokens) {
  auto artifact = own(zmlc_artifact_free, zmlc_artifact_open, path);
  auto platform = own(zmlc_platform_free, zmlc_platform_new, nullptr, 0);
  auto model = own(zmlc_model_free, zmlc_model_load, artifact.get(), platform.get(), nullptr);
  auto generator = own(zmlc_generator_free, zmlc_generator_new, model.get());

  auto options = own(zmlc_generate_options_free, zmlc_generate_options_new);
  check(zmlc_generate_options_set_max_tokens(options.get(), max_tokens));
  zmlc_message message{"user", question};
  auto stream = own(zmlc_stream_free, zmlc_generator_chat, generator.get(), &message, 1, options.get());

  const char *piece;
  size_t size;
  while (check(zmlc_stream_next(stream.get(), &piece, &size)), piece) {
    std::cout << std::string_view(piece, size) << std::flush;
  }
  std::cout << '\n';
  std::cerr << "finished: " << zmlc_stream_finish(stream.get()) << '\n';
}

}  // namespace

int main(int count, char **words) {
  if (count != 3 && count != 4) return std::cerr << "usage: chat FILE.zmlc QUESTION [MAX_TOKENS]\n", 2;
  try {
    answer(words[1], words[2], count == 4 ? std::stoul(words[3]) : 256);
  } catch (const std::exception &error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
