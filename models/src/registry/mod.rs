//! Finding the code for a model by its `model_type`.

mod recipe;

use std::{collections::BTreeMap, fmt, path::Path, sync::Arc};

use zmlc_compiler::{
    ArtifactBuilder, Error, Result, Weights,
    runtime::{
        Artifact,
        shapes::Escaped,
        weights::{Format, ModelFiles, internal::file},
    },
};

use self::recipe::{Recipe, Settings};
use crate::{
    Folder, ModelOptions,
    decoders::{
        bart, deepseek, gemma, gemma4, gguf, glm4_moe, gpt_oss, gpt2, lfm2, llama, qwen_vl,
        qwen3_5, smollm3, smolvlm, t5,
    },
    encoders::{bert, modernbert},
    files::{ONNX_ROUTE, quantized::Scheme},
    options::not_for,
    speech::{self, wav2vec2},
    vision::{clip, detr, resnet, timm, vit},
};

type Add = fn(&mut ArtifactBuilder, &Folder, &ModelOptions) -> Result<()>;
type Family = dyn Fn(&mut ArtifactBuilder, &Folder, &ModelOptions) -> Result<()> + Send + Sync;

const BUILT_IN: &[(&[&str], Add)] = &[
    (
        &["llama", "mistral", "ministral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe"],
        llama::add,
    ),
    (&["gemma2", "gemma3", "gemma3_text"], gemma::add),
    (&["gemma4", "gemma4_text"], gemma4::add),
    (&["gpt2"], gpt2::add),
    (&["gpt_oss"], gpt_oss::add),
    (&["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"], qwen3_5::add),
    (&["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"], qwen_vl::add),
    (&["idefics3", "smolvlm"], smolvlm::add),
    (&["deepseek_v3"], deepseek::add),
    (&["glm4_moe"], glm4_moe::add),
    (&["lfm2"], lfm2::add),
    (&["smollm3"], smollm3::add),
    (&["bart"], bart::add),
    (&["modernbert"], modernbert::add),
    (&["clip", "siglip"], clip::add),
    (&["wav2vec2"], wav2vec2::add),
    (&["detr"], detr::add),
    (&["timm_wrapper"], timm::add),
    (&["bert", "distilbert", "mpnet", "roberta", "xlm-roberta"], bert::add),
    (&["t5"], t5::add),
    (&["whisper"], speech::add),
    (&["vit", "dinov2"], vit::add),
    (&["resnet"], resnet::add),
];

/// The model families, by the `model_type` of their `config.json`. The default has the built-in ones.
#[derive(Clone)]
pub struct Registry(BTreeMap<String, Arc<Family>>);

impl Default for Registry {
    fn default() -> Registry {
        let mut registry = Registry(BTreeMap::new());
        for &(names, add) in BUILT_IN {
            for &name in names {
                registry.register(name, move |builder, files, options| {
                    let config = files.config()?;
                    Scheme::read(&config)?;
                    not_for(
                        &(options.shapes.reranks && name != "qwen3").then_some(()),
                        "reranking by a language model's logits",
                        &format!("a {name} model"),
                    )?;
                    // A folder with code of its own may only borrow a family's name. Phi-3's and DeepSeek's are transformers' own.
                    if !["phi3", "deepseek_v3"].contains(&name) {
                        config
                            .forbid("auto_map")
                            .map_err(|it| Error::Invalid(format!("{it}\n  {ONNX_ROUTE}")))?;
                    }
                    add(builder, files, options)
                });
            }
        }
        registry
    }
}

impl Registry {
    /// Adds a family, in the place of any with this name. `add` puts a folder's entries, weights and assets into the builder.
    pub fn register(
        &mut self,
        model_type: impl Into<String>,
        add: impl Fn(&mut ArtifactBuilder, &Folder, &ModelOptions) -> Result<()> + Send + Sync + 'static,
    ) -> &mut Self {
        self.0.insert(model_type.into(), Arc::new(add));
        self
    }

    /// The names of its families, sorted.
    pub fn model_types(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// [`add_model`](crate::add_model) with these families.
    pub fn add_model(
        &self,
        builder: &mut ArtifactBuilder,
        source: impl AsRef<Path>,
        options: &ModelOptions,
    ) -> Result<()> {
        let source = source.as_ref();
        if source.is_file() && file::map(source).is_ok_and(|content| Artifact::recognizes(&content))
        {
            let origin = source.display().to_string();
            return recipe::add_again(self, builder, (&Artifact::open(source)?, origin), options);
        } else if source.is_file() || ModelFiles::with_file(source)?.is_some() {
            return add_file(builder, source, options);
        }
        let files = ModelFiles::open(source)?;
        self.add_folder(builder, Folder::of_files(files.clone())?, options).or_else(|error| {
            // A repository of GGUF files may have a config too.
            let names = files.names()?;
            let ending = |end: &'static str| names.iter().filter(move |name| name.ends_with(end));
            let has_others = ending(".safetensors").chain(ending(".bin")).next().is_some();
            let path = |name: &str| format!("{}/{name}", files.origin().trim_end_matches('/'));
            match Vec::from_iter(ending(".gguf").filter(|_| !has_others))[..] {
                [] => Err(error),
                [only] => add_file(builder, path(only).as_ref(), options),
                ref several => Err(Error::Invalid(format!(
                    "{} holds several GGUF files; choose one:{}",
                    files.origin(),
                    String::from_iter(
                        several.iter().map(|name| format!("\n  {}", Escaped(&path(name))))
                    )
                ))),
            }
        })
    }

    pub(crate) fn add_folder(
        &self,
        builder: &mut ArtifactBuilder,
        mut files: Folder,
        options: &ModelOptions,
    ) -> Result<()> {
        files.refuse_altering_files()?;
        files.is_converted = options.converts();
        let mut config = files.config()?;
        // timm's own configs name no type.
        if config.value("pretrained_cfg").is_some() {
            config = config.with_defaults(&serde_json::json!({ "model_type": "timm_wrapper" }));
        }
        let unknown = |error: Error| Error::Invalid(format!("{error}\n  {ONNX_ROUTE}"));
        let Some(add) = self.0.get(&config.get::<String>("model_type").map_err(unknown)?) else {
            return Err(unknown(
                config.unsupported("model_type", &Vec::from_iter(self.model_types()).join(", ")),
            ));
        };
        add(builder, &files, options)?;
        Recipe { settings: Settings::Folder(files.read.take()), shapes: options.shapes.clone() }
            .add_to(builder);
        Ok(())
    }
}

fn add_file(builder: &mut ArtifactBuilder, source: &Path, options: &ModelOptions) -> Result<()> {
    not_for(&options.shapes.reranks.then_some(()), "reranking", "a GGUF file")?;
    let weights = Weights::open(source)?;
    match weights.format() {
        Some(Format::Gguf) => {
            let settings = Settings::Gguf(gguf::add(builder, &weights, options)?);
            Recipe { settings, shapes: options.shapes.clone() }.add_to(builder);
            Ok(())
        }
        _ => Err(Error::Invalid(format!(
            "{} holds only weights\n  help: give the model's folder, which has its config.json",
            source.display()
        ))),
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.model_types()).finish()
    }
}
