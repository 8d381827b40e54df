//! A decoder that reads whole texts, to embed or to score them.

use serde_json::{Value, json};
use zmlc_compiler::{
    ArtifactBuilder, Error, Result,
    nn::{KvCache, Linear, Step},
    prelude::*,
};
use zmlc_text::{GenerateSettings, Tokenizer};

use super::caches::PAGE;
use crate::{
    Folder, ModelOptions, TextAssets,
    blocks::{Checkpoint, Config, SelfAttention, Stack, look_up, settled},
    encoders::{
        self, Texts,
        sentence::{self, Sentence},
    },
};

/// The words that Qwen3's rerankers were trained on, for a folder whose own template does not take a query and a document.
const JUDGING: &str = concat!(
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct provided. ",
    "Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: ",
    "{{ messages[0].content if messages[0].role == 'system' else 'Given a web search query, retrieve relevant passages that answer the query' }}",
    "\n<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}",
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n{{ '\\n' }}",
);

pub(super) enum Task {
    Embed(Sentence),
    /// By a head of its own.
    Classify,
    /// By the logit of one token, less that of any other.
    Rerank(u32, Option<u32>),
}

type Model = Stack<SelfAttention>;

/// The features of each token. The texts are the sequences of one step, whose cache lasts only for that.
fn features(model: &Model, config: &Config, ids: Tensor) -> Tensor {
    let (count, len) = (ids.dim("b"), ids.dim("s"));
    let (zeros, row) = (Tensor::zeros(shape![count; i32]), len.div_ceil(PAGE));
    let step = Step::paged(
        count * len,
        zeros,
        zeros + len,
        Tensor::arange(count * row, DType::I32).reshape([count, row]),
        PAGE,
    );
    let caches = config.layers.iter().map(|it| {
        KvCache::zeros(shape![h = it.kv_heads, s = count * row * PAGE, hd = it.head_dim; f32])
    });
    let (x, _) = model.hidden(ids.merge(["b", "s"], "s"), &step, caches.collect());
    model.ends.features(x).split_axis("s", [("b", count), ("s", len)])
}

impl Task {
    /// What a folder is for, unless that is generating.
    pub fn of(files: &Folder, options: &ModelOptions) -> Result<Option<Task>> {
        let modules = sentence::modules(files)?;
        if let Some(module) = modules
            .iter()
            .find(|it| it.get::<String>("type").is_ok_and(|it| it.ends_with(".LogitScore")))
        {
            let json = files.required(&format!("{}/config.json", module.get::<String>("path")?))?;
            return Ok(Some(Task::Rerank(
                json.get("true_token_id")?,
                json.find("false_token_id")?,
            )));
        } else if options.shapes.reranks {
            let tokenizer = Tokenizer::from_json(&files.tokenizer()?)
                .map_err(|it| Error::Invalid(it.to_string()))?;
            let id = |word| {
                tokenizer.id_of(word).ok_or_else(|| {
                    Error::Invalid(format!("the vocabulary of {} lacks {word:?}", files.origin()))
                })
            };
            return Ok(Some(Task::Rerank(id("yes")?, Some(id("no")?))));
        }
        let sentence = Sentence::read(files)?;
        if options.shapes.embeds || sentence.pools() {
            return Ok(Some(Task::Embed(sentence)));
        }
        Ok([None, Some(Task::Embed(sentence)), Some(Task::Classify)]
            .into_iter()
            .nth(files.config()?.expect_architecture(&[
                "ForCausalLM",
                "Model",
                "ForSequenceClassification",
            ])?)
            .flatten())
    }

    pub fn add(
        self,
        builder: &mut ArtifactBuilder,
        (files, options): (&Folder, &ModelOptions),
        mut config: Config,
    ) -> Result<()> {
        options.check_for("a decoder that embeds or scores", false)?;
        let (mut weights, conversation) =
            (Checkpoint::language_model(files, &config)?, self.conversation(files)?);
        if !matches!(self, Task::Rerank(..)) {
            (weights, config.tied) =
                (weights.renamed(|name| (name != "lm_head.weight").then(|| name.into()))?, true);
        }
        if let Task::Embed(sentence) = &self {
            weights = sentence.with_weights(files, weights)?;
        }
        let weights = options.store(&settled(weights, &mut config)?)?;
        let model = Model::load(&weights, &config, SelfAttention::load)?;
        let parts = (&model, &weights, [model.ends.head().weight.dim(0), config.max_context]);
        match self {
            Task::Embed(sentence) => {
                sentence.add(builder, (files, options), parts, |model, texts| {
                    features(model, &config, texts.ids)
                })
            }
            Task::Rerank(yes, no) => encoders::add_scorer(
                builder,
                (files, options),
                parts,
                (false, conversation),
                |model, texts| {
                    let row = |id: u32| look_up(&model.ends.head(), Tensor::new([id as i32]));
                    Linear::new(no.map_or(row(yes), |no| row(yes) - row(no)), None)
                        .forward(features(model, &config, texts.ids).take("s", texts.lengths - 1))
                },
            ),
            Task::Classify => {
                let (head, padding) = (
                    Linear::from_weights(&weights.at("score"))?,
                    files.config()?.or("pad_token_id", -1i32)?,
                );
                encoders::add_scorer(
                    builder,
                    (files, options),
                    parts,
                    (false, conversation),
                    |model, Texts { ids, real, .. }| {
                        let last = (real & ids.ne(padding))
                            .select(Tensor::arange(("s", ids.dim("s")), DType::I32), 0)
                            .max("s");
                        head.forward(features(model, &config, ids).take("s", last))
                    },
                )
            }
        }
    }

    /// For `classify.json`: the template of a query and a document, and the instruction before them.
    fn conversation(&self, files: &Folder) -> Result<Value> {
        let mut settings: GenerateSettings =
            TextAssets::generating(files, &Default::default())?.settings;
        settings.chat_template.take_if(|it| {
            !["query", "document"].iter().all(|role| {
                it.contains(&format!("\"{role}\"")) || it.contains(&format!("'{role}'"))
            })
        });
        if matches!(self, Task::Rerank(..)) {
            settings.chat_template.get_or_insert(JUDGING.into());
        }
        let overall = files.json("config_sentence_transformers.json")?;
        let instruction = overall
            .find::<String>("default_prompt_name")?
            .map(|it| overall.object("prompts")?.get::<String>(&it))
            .transpose()?;
        Ok(if settings.chat_template.is_some() {
            json!({ "settings": settings, "instruction": instruction })
        } else {
            Value::Null
        })
    }
}
