//! A language model of a user's own.

use zmlc::{
    models::{Decoder, ModelOptions, Registry, TextAssets, add_decoder},
    nn::{Attention, KvCache, Step},
    prelude::*,
    text::{Engine, EngineOptions, GenerateOptions, Generator},
};

use crate::support::*;

/// Learned positions, heads before tokens, and one key head for all.
#[derive(Module)]
struct Tiny {
    #[axes(vocab, d)]
    tokens: Tensor,
    #[axes(position, d)]
    positions: Tensor,
    #[module(skip)]
    forgets_last: bool,
}

impl Tiny {
    fn rows(&self, ids: Tensor, positions: Tensor) -> [Tensor; 3] {
        let x = self.tokens.take("vocab", ids) + self.positions.take("position", positions);
        let heads = x.split_axis("d", [("h", 2), ("hd", 4)]).transpose(["h", "s", "hd"]);
        [heads, heads.slice("h", ..1).sin(), heads.slice("h", 1..) * 3]
    }

    fn logits(&self, mixed: Tensor) -> Tensor {
        mixed.transpose(["s", "h", "hd"]).merge(["h", "hd"], "d").dot(self.tokens, "d")
    }
}

impl Decoder for Tiny {
    fn max_context(&self) -> usize {
        self.positions.dim("position")
    }

    fn cache_sizes(&self) -> Vec<[usize; 2]> {
        vec![[1, 4]]
    }

    fn forward(
        &self,
        ids: Tensor,
        step: &Step,
        mut caches: Vec<KvCache>,
    ) -> (Tensor, Vec<KvCache>) {
        let (mixed, cache) = step.attend(
            &Attention::new().scale(2.0),
            self.rows(ids, step.positions()),
            caches.remove(0),
        );
        let logits = self.logits(mixed);
        (if self.forgets_last { logits } else { step.last(logits) }, vec![cache])
    }
}

#[test]
fn it_gets_batching_from_its_forward() {
    let table = |rows| {
        Array::from_scalars(shape![rows, 8; f32], (0..8 * rows).map(|at| ((at * at) as f64).sin()))
            .unwrap()
    };
    let weights = Weights::from_arrays([("tokens", table(288)), ("positions", table(50))]);
    let (model, text) = (
        Tiny::from_weights(&weights).unwrap(),
        TextAssets::open(repository("tests/fixtures/models/tokenizer")).unwrap(),
    );
    let (mut builder, options) =
        (Artifact::builder(), ModelOptions::default().lengths([8]).batches([2]));
    add_decoder(&mut builder, &model, &weights, &text, &options).unwrap();
    let generator = Generator::new(&builder.build().unwrap().load(cpu())).unwrap();
    let engine = Engine::new(&generator, &EngineOptions::default()).unwrap();

    // Every position at once, with no cache and no kernels.
    let whole = |model: &Tiny, ids: Tensor| {
        let [q, k, v] = model.rows(ids, Tensor::arange(("s", 50), DType::I32));
        model.logits(Attention::new().scale(2.0).causal().forward(q, k, v)).argmax("vocab")
    };
    let program = trace(&model, whole, shape![s = 50; i32])
        .unwrap()
        .with_options(zmlc::CompileOptions::default().kernels(false));
    let whole = program.compile(cpu()).unwrap().bind(&cpu().upload(&weights).unwrap()).unwrap();
    let prompts = ["the cat in the hat", "a"].map(|text| generator.prompt(text).unwrap());
    for (prompt, mut reply) in prompts
        .iter()
        .zip(prompts.each_ref().map(|it| engine.submit(it, &GenerateOptions::default()).unwrap()))
    {
        reply.by_ref().for_each(|piece| drop(piece.unwrap()));
        let ids: Vec<i32> = prompt.iter().chain(reply.ids()).map(|&id| id as i32).collect();
        let best: Vec<i32> = whole.call(vector(&ids)).unwrap().to_vec().unwrap();
        assert_eq!(ids[prompt.len()..], best[prompt.len() - 1..49]);
    }

    let add = |model: &Tiny, options: ModelOptions| {
        add_decoder(&mut Artifact::builder(), model, &weights, &text, &options)
    };
    assert_error(
        add(&Tiny { forgets_last: true, ..model }, options.clone()),
        "the tokens that `Step::last` picks",
    );
    assert_error(add(&model, options.clone().tensor_parallel(2)), "does not apply");
    assert_error(add(&model, options.clone().cache_tokens(0)), "must hold from 1");
    assert_error(add(&model, options.cache_dtype(DType::F64)), "a cache cannot hold f64");
}

type Mix = fn(Tensor) -> Tensor;

/// [`Tiny`], with something done to its tokens' rows before attention or after.
#[derive(Module)]
struct Mixing {
    tiny: Tiny,
    #[module(skip)]
    mix: Option<(Mix, usize)>,
    #[module(skip)]
    is_wide: bool,
}

impl Decoder for Mixing {
    fn max_context(&self) -> usize {
        50
    }

    fn cache_sizes(&self) -> Vec<[usize; 2]> {
        self.tiny.cache_sizes()
    }

    fn forward(
        &self,
        ids: Tensor,
        step: &Step,
        mut caches: Vec<KvCache>,
    ) -> (Tensor, Vec<KvCache>) {
        let mixed = |x: Tensor, at| self.mix.filter(|it| it.1 == at).map_or(x, |it| it.0(x));
        let dtype = if self.is_wide { DType::F64 } else { DType::F32 };
        let rows = self.tiny.rows(ids, step.positions());
        let rows = [0, 1, 2].map(|at| mixed(rows[at], at).convert(dtype));
        let (x, cache) = step.attend(&Attention::new(), rows, caches.remove(0));
        (step.last(self.tiny.logits(mixed(x.convert(DType::F32), 3))), vec![cache])
    }
}

#[test]
fn tokens_that_meet_outside_attention_are_refused() {
    let tables =
        [("tokens", 288), ("positions", 50)].map(|(name, rows)| (name, ramp(shape![rows, 8; f32])));
    let weights = Weights::from_arrays(tables);
    let text = TextAssets::open(repository("tests/fixtures/models/tokenizer")).unwrap();
    let add = |mix, is_wide| {
        let model = Mixing { tiny: Tiny::from_weights(&weights).unwrap(), mix, is_wide };
        add_decoder(&mut Artifact::builder(), &model, &weights, &text, &ModelOptions::default())
    };
    let mixes: [Mix; 4] = [
        |x| x - x.mean("s"),
        |x| x.cumsum("s"),
        |x| x + x.reverse("s"),
        |x| x + x.take("s", Tensor::zeros(shape![s = x.dim("s"); i32])),
    ];
    for is_wide in [false, true] {
        add(Some((|x| x - x.mean("hd"), 1)), is_wide).unwrap();
        for (mix, at) in mixes.into_iter().flat_map(|mix| [0, 1, 2, 3].map(|at| (mix, at))) {
            assert_error(
                add(Some((mix, at)), is_wide),
                "but they meet at tests/suite/models/own_decoder.rs",
            );
        }
    }
}

#[test]
fn a_step_names_what_does_not_fit() {
    let attend = |attention: Attention<'_>, rows: Shape, cache: Shape| {
        trace_fn(
            |x: Tensor| {
                let step =
                    Step::paged(2, Tensor::new([0]), Tensor::new([2]), Tensor::new([[0]]), 4);
                step.attend(&attention, [x; 3], KvCache::zeros(cache)).0
            },
            rows,
        )
    };
    let (rows, cache) = (shape![s = 2, h = 1, d = 3; f32], shape![1, 8, 3; f16]);
    attend(Attention::new(), rows.clone(), cache.clone()).unwrap();
    assert_error(
        attend(Attention::new().start(1), rows.clone(), cache.clone()),
        "only a scale, a soft cap, sinks and a sliding window",
    );
    assert_error(
        attend(Attention::new(), shape![s = 3, h = 1, d = 3; f32], cache.clone()),
        "the step has 2 tokens",
    );
    assert_error(
        attend(Attention::new(), shape![s = 2, d = 3, h = 1; f32], cache),
        "the axes `s` and `h`, and then features",
    );
    assert_error(attend(Attention::new(), rows.clone(), shape![1, 9, 3; f16]), "whole pages of 4");
    assert_error(attend(Attention::new(), rows, shape![2, 8, 3; f16]), "the update's heads");
}

#[test]
fn a_registry_finds_it_in_a_folder_and_in_its_artifact() {
    let (sandbox, mut registry) = (super::with_model("tokenizer"), Registry::default());
    sandbox.write("model/config.json", r#"{"model_type": "tiny", "context": 40}"#);
    let tables =
        [("tokens", 288), ("positions", 50)].map(|(name, rows)| (name, ramp(shape![rows, 8; f32])));
    Weights::from_arrays(tables).save(sandbox.path("model/model.safetensors")).unwrap();
    let add = |registry: &Registry, source: &str, options: ModelOptions| {
        let mut builder = Artifact::builder();
        registry.add_model(&mut builder, sandbox.path(source), &options.batches([1]))?;
        builder.target("portable")?.write(sandbox.path("m.zmlc"))?;
        Ok::<_, zmlc::Error>(Artifact::open(sandbox.path("m.zmlc"))?)
    };
    assert_error(add(&registry, "model", ModelOptions::default()), "`model_type`: \"tiny\"");

    registry.register("tiny", |builder, files, options| {
        let (options, text) = (
            options.clone().context(files.config()?.get("context")?),
            TextAssets::read(files, options)?,
        );
        let weights = options.store(&files.weights()?)?;
        add_decoder(builder, &Tiny::from_weights(&weights)?, &weights, &text, &options)
    });
    assert!(["tiny", "whisper"].iter().all(|name| registry.model_types().any(|it| it == *name)));
    add(&registry, "model", ModelOptions::default()).unwrap();
    let again = add(&registry, "m.zmlc", ModelOptions::default().cache_dtype(DType::F16)).unwrap();
    assert_eq!(Generator::new(&again.load(cpu())).unwrap().context(), 40);
}
