//! Images in a conversation, beside what `families` compares with transformers.

use zmlc::{
    media::Image,
    models::ModelOptions,
    prelude::*,
    text::{ChatOptions, Engine, EngineOptions, Generator, Message},
};

use super::{engine::endless, hybrids::loaded};
use crate::support::*;

fn noise(seed: u64, [width, height]: [u32; 2]) -> Image {
    let mut random = fastrand::Rng::with_seed(seed);
    Image::from_rgb(width, height, (0..3 * width * height).map(|_| random.u8(..)).collect())
        .unwrap()
}

fn generator(name: &str) -> Generator {
    Generator::new(&loaded(
        name,
        ModelOptions::default().lengths([16]).batches([1, 4]).dtype(DType::F32),
    ))
    .unwrap()
}

#[test]
fn a_prefix_is_reused_only_for_the_same_image_and_a_batch_keeps_images_apart() {
    for name in ["sees_qwen3_5", "sees_gemma4_whole", "sees_smolvlm"] {
        let generator = generator(name);
        let (engine, options) = (
            Engine::new(&generator, &EngineOptions::default()).unwrap(),
            endless(&generator).max_tokens(6).log_probs(0),
        );
        let prompt = |seed: u64, question: &str| {
            let turns = [
                Message::system("the dog ate 1 2 3 4 5 ".repeat(3)),
                Message::user("").and_image(noise(seed, [30, 22])).and_text(&question.repeat(9)),
            ];
            generator.conversation(&turns, &ChatOptions::default()).unwrap()
        };
        let prompts = [prompt(1, "the cat 1 2 "), prompt(2, "the cat 1 2 "), prompt(3, "hats")];
        assert_eq!(prompts[0].ids, prompts[1].ids);
        let token = generator.settings().images.as_ref().unwrap().token;
        let [first, last] = [
            prompts[0].ids.iter().position(|&it| it == token),
            prompts[0].ids.iter().rposition(|&it| it == token),
        ]
        .map(Option::unwrap);

        engine.answer(&prompts[0], &options).unwrap().for_each(drop);
        let (replies, mut all) =
            (prompts.each_ref().map(|it| engine.answer(it, &options).unwrap()), Vec::new());
        for (at, (mut reply, prompt)) in replies.into_iter().zip(&prompts).enumerate() {
            let got =
                Vec::from_iter(reply.by_ref().map(|it| it.unwrap().log_probs.unwrap().log_prob));
            let mut alone = generator.answer(prompt, &options).unwrap();
            alone.by_ref().for_each(drop);
            assert_close(
                &got,
                &Vec::from_iter(alone.log_probs().iter().map(|it| it.log_prob)),
                1e-4 + 8.0 * product_error() as f32,
            );
            assert!(
                if at == 0 { reply.cached_tokens() > last } else { reply.cached_tokens() <= first },
                "{name}: {}",
                reply.cached_tokens()
            );
            all.push(got);
        }
        assert_ne!(all[0], all[1], "{name}");
    }
}

#[test]
fn text_cannot_stand_for_an_image_and_what_does_not_fit_is_refused() {
    let (generator, options) = (generator("sees_qwen2_vl"), ChatOptions::default());
    let showing = |sides, text: &str| [Message::user(text).and_image(noise(1, sides))];
    let count = |text| {
        generator
            .conversation(&showing([8, 8], text), &options)
            .unwrap()
            .ids
            .iter()
            .filter(|&&it| it == 2)
            .count()
    };
    assert_eq!(count("<|image_pad|>"), count("a"));
    assert_error(
        generator
            .conversation(&showing([8, 8], "<|image_pad|>"), &options.clone().control_tokens(true)),
        "places for 2",
    );
    assert_error(generator.chat_prompt(&showing([8, 8], "a"), &options), "`conversation`");
    assert_error(generator.conversation(&showing([402, 2], "a"), &options), "200 times");
    let many = (0..40).fold(Message::user("a"), |it, seed| it.and_image(noise(seed, [30, 30])));
    assert_error(generator.conversation(&[many], &options), "the context holds 512");
    for sides in [[1, 1], [400, 2], [3, 500]] {
        let prompt = generator.conversation(&showing(sides, "a"), &options).unwrap();
        assert!(
            generator
                .answer(&prompt, &endless(&generator).max_tokens(1))
                .unwrap()
                .all(|it| it.is_ok()),
            "{sides:?}"
        );
    }

    let blind =
        Generator::new(&loaded("smollm3", ModelOptions::default().lengths([8]).batches([1])))
            .unwrap();
    assert_error(blind.conversation(&showing([8, 8], "a"), &options), "sees images");
    assert_error(
        blind.answer(
            &generator.conversation(&showing([8, 8], "a"), &options).unwrap(),
            &endless(&blind),
        ),
        "another model",
    );
}
