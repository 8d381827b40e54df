//! From a text's token features to one vector, as a sentence-transformers folder states it.

use serde_json::Value;
use zmlc_compiler::{Error, Result, prelude::*};

use crate::{
    folder::Folder,
    json::{self, Json},
};

/// Takes the features, whether each position is real, and each text's length.
type Mode = fn(Tensor, Tensor, Tensor) -> Tensor;

fn sum(x: Tensor, real: Tensor) -> Tensor {
    real.select(x, 0).sum("s")
}

/// Each mode's name, its older flag, and itself, in the order that their results are joined.
const MODES: [(&str, &str, Mode); 5] = [
    ("cls", "pooling_mode_cls_token", |x, _, _| x.at("s", 0)),
    ("max", "pooling_mode_max_tokens", |x, real, _| real.select(x, f32::MIN).max("s")),
    ("mean", "pooling_mode_mean_tokens", |x, real, len| sum(x, real) / len.convert(DType::F32)),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", |x, real, len| {
        sum(x, real) / len.convert(DType::F32).sqrt()
    }),
    ("lasttoken", "pooling_mode_lasttoken", |x, _, len| x.take("s", len - 1)),
];

pub(super) struct Pooling {
    modes: Vec<Mode>,
    normalize: bool,
}

impl Pooling {
    /// A folder without `modules.json` gets the plain mean, as it does in sentence-transformers.
    pub fn read(files: &Folder) -> Result<Pooling> {
        let mut pooling = Pooling { modes: vec![MODES[2].2], normalize: false };
        for fields in json::parse::<Vec<_>>(files, "modules.json")?.unwrap_or_default() {
            let module = Json { origin: format!("modules.json of {}", files.origin()), fields };
            match module.get::<String>("type")?.rsplit('.').next() {
                Some("Transformer") => module.expect("path", "")?,
                Some("Pooling") => {
                    pooling.modes = modes(&Json::required(
                        files,
                        &format!("{}/config.json", module.get::<String>("path")?),
                    )?)?
                }
                Some("Normalize") => pooling.normalize = true,
                _ => return Err(module.unsupported("type", "Transformer, Pooling and Normalize")),
            }
        }
        Ok(pooling)
    }

    pub fn apply(&self, features: Tensor, real: Tensor, lengths: Tensor) -> Tensor {
        let pooled =
            Tensor::concat(self.modes.iter().map(|mode| mode(features, real, lengths)), "d");
        if self.normalize { pooled.normalize("d", 1e-12) } else { pooled }
    }
}

fn modes(json: &Json) -> Result<Vec<Mode>> {
    json.expect("pooling_mode_weightedmean_tokens", false)?;
    let named = |name: &Value| {
        let found = MODES.iter().find(|mode| *name == mode.0).map(|mode| mode.2);
        found.ok_or_else(|| json.unsupported("pooling_mode", &MODES.map(|mode| mode.0).join(", ")))
    };
    let modes: Vec<Mode> = match json.value("pooling_mode") {
        Some(Value::Array(names)) => names.iter().map(named).collect::<Result<_>>()?,
        Some(name) => vec![named(name)?],
        None => {
            let flagged = MODES
                .iter()
                .map(|&(name, flag, mode)| Ok(json.or(flag, name == "mean")?.then_some(mode)));
            flagged.filter_map(Result::transpose).collect::<Result<_>>()?
        }
    };
    if modes.is_empty() {
        Err(Error::Invalid(format!("{} turns on no pooling mode", json.origin)))
    } else {
        Ok(modes)
    }
}
