// Greedy decoding with the drafters of llama.cpp's server.

#include <algorithm>
#include <chrono>

#include "speculative.h"

// Gives the number of new tokens, or -1, and the seconds of all but the first. `draft` is null unless the method needs it.
// `lengths` are those of an n-gram and of its draft, or 0 for llama.cpp's defaults.
extern "C" int speculate(llama_context *target, llama_context *draft, const char *method, const int *lengths,
                         const llama_token *prompt, int prompt_len, llama_token *out, int most, double *seconds) try {
    common_params_speculative params;
    params.types = {common_speculative_type_from_name(method)};
    params.draft.ctx_tgt = target;
    params.draft.ctx_dft = draft;
    if (lengths[0] > 0) {
        params.ngram_simple.size_n = lengths[0];
        params.ngram_simple.size_m = lengths[1];
    }
    common_speculative_ptr drafter(common_speculative_init(params, 1));
    const llama_vocab *vocabulary = llama_model_get_vocab(llama_get_model(target));
    auto forget = [](llama_context *context, int from) {
        if (context) llama_memory_seq_rm(llama_get_memory(context), 0, from, -1);
    };
    common_batch batch(target);
    auto run = [&] {
        return llama_process(target, LLAMA_PROCESS_TYPE_DECODE, batch.get()) == 0 &&
               (!drafter || common_speculative_process(drafter.get(), batch));
    };
    auto best = [&](int row) {
        const float *logits = llama_get_logits_ith(target, row);
        return llama_token(std::max_element(logits, logits + llama_vocab_n_tokens(vocabulary)) - logits);
    };

    llama_tokens read(prompt, prompt + prompt_len), guesses;
    forget(target, 0);
    forget(draft, 0);
    for (int at = 0; at < prompt_len; at++) batch.add(prompt[at], at, 0, at == prompt_len - 1);
    if (!run()) return -1;
    if (drafter) common_speculative_begin(drafter.get(), 0, read);
    int count = 0;
    out[count++] = best(prompt_len - 1);
    auto goes_on = [&] { return count < most && !llama_vocab_is_eog(vocabulary, out[count - 1]); };
    const auto start = std::chrono::steady_clock::now();
    while (goes_on()) {
        const int position = read.size();
        guesses.clear();
        if (drafter && most - count > 1) {
            auto &wanted = common_speculative_get_draft_params(drafter.get(), 0);
            wanted.drafting = true;
            wanted.n_max = most - count - 1;
            wanted.pos0 = position;
            wanted.id_last = out[count - 1];
            wanted.prompt = &read;
            wanted.result = &guesses;
            common_speculative_draft(drafter.get());
            forget(draft, position);
        }
        batch.clear();
        batch.add(out[count - 1], position, 0, true);
        for (llama_token guess : guesses) batch.add(guess, position + batch.size(), 0, true);
        if (!run()) return -1;
        size_t right = 0;
        for (;; right++) {
            read.push_back(out[count - 1]);
            out[count++] = best(right);
            if (!goes_on() || right == guesses.size() || guesses[right] != out[count - 1]) break;
        }
        if (!guesses.empty()) common_speculative_accept(drafter.get(), 0, right);
        forget(target, read.size());
        forget(draft, read.size());
    }
    *seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    return count;
} catch (const std::exception &error) {
    fprintf(stderr, "%s\n", error.what());
    return -1;
}
