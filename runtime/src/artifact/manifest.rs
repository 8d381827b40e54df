//! The JSON manifest of format 1. docs/artifacts.md gives each field's meaning.

#![allow(missing_docs)]

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use zmlc_kernel_abi::{Plan, VERSION};
use zmlc_shape::Quantization;

use super::{Dimension, forms::forms_for};
use crate::{
    CompileOptions, MemoryNeeds, PlatformKind, Shape, Signature,
    compile::compiled::Contents,
    data::container::{Kind, SectionId},
    platform::machine::Machine,
};

pub const ARTIFACT: Kind = Kind { magic: *b"\x89ZMLC\r\n\x1a", name: "artifact", version: 1 };

/// What a manifest requires if any signature in it has checks.
pub const CHECKS: &str = "checks";

/// What it requires if any signature has sizes that vary, or random operators.
pub const VARYING: &str = "varying";

/// Dense, row-major and little-endian.
pub const PLAIN: &str = "plain";

/// The name of the encoding in which a device holds a weight. Blocks have 16 rows interleaved.
pub fn encoding(blocks: Option<Quantization>) -> String {
    blocks.map_or_else(|| PLAIN.to_owned(), |format| format!("{format}x16"))
}

/// The most targets, entries and assets, and the most buckets and dimensions of an entry.
pub const MAX_ITEMS: usize = 4096;

/// Lists that are searched from the start at each use. Writers and readers share their limit.
mod few {
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

    use super::MAX_ITEMS as MAX;

    fn check(count: usize) -> Result<(), String> {
        match count {
            ..=MAX => Ok(()),
            _ => Err(format!(
                "a list of targets, entries, buckets or assets may have {MAX} items, and one has {count}"
            )),
        }
    }

    pub fn serialize<S: Serializer>(items: &[impl Serialize], to: S) -> Result<S::Ok, S::Error> {
        check(items.len()).map_err(ser::Error::custom)?;
        items.serialize(to)
    }

    pub fn deserialize<'a, D: Deserializer<'a>, T: Deserialize<'a>>(
        from: D,
    ) -> Result<Vec<T>, D::Error> {
        let items = Vec::deserialize(from)?;
        check(items.len()).map(|()| items).map_err(de::Error::custom)
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Manifest {
    pub producer: String,
    /// Features that a reader must know. This version knows [`CHECKS`] and [`VARYING`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub requires: Vec<String>,
    #[serde(with = "few")]
    pub targets: Vec<String>,
    #[serde(with = "few")]
    pub entries: Vec<EntryRecord>,
    /// By the name of their entry.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub dimensions: BTreeMap<String, Vec<Dimension>>,
    #[serde(default)]
    pub weights: Vec<WeightRecord>,
    #[serde(default, with = "few")]
    pub assets: Vec<AssetRecord>,
    /// Programs that a card must [pass](super::forms::passes_trial) before it runs the forms with zmlc's CUDA kernels.
    #[serde(default, with = "few", skip_serializing_if = "Vec::is_empty")]
    pub trials: Vec<BucketRecord>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct EntryRecord {
    pub name: String,
    #[serde(with = "few")]
    pub buckets: Vec<BucketRecord>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BucketRecord {
    pub signature: Signature,
    #[serde(default)]
    pub options: CompileOptions,
    pub portable: SectionId,
    #[serde(default)]
    pub lowered: Vec<LoweredRecord>,
    #[serde(default)]
    pub native: Vec<NativeRecord>,
    /// By its name, the plan of each lowered form and of the native code that was made from that.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub plans: BTreeMap<String, SectionId>,
    /// The platforms for which it cannot be compiled without a device.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub on_device: BTreeSet<String>,
}

impl BucketRecord {
    /// The lowered form of this name that this release can serve, given its kernels.
    pub fn lowered_as(&self, name: &str) -> Option<&LoweredRecord> {
        self.lowered.iter().find(|form| {
            form.platform == name
                && form.kernels <= VERSION
                && !self.lacks_plan(&form.platform, form.kernels)
        })
    }

    /// The name of the form that native code was made from, unless that is the portable one.
    pub(super) fn origin_of(&self, code: &NativeRecord) -> Option<&'static str> {
        let kind = PlatformKind::ALL.iter().find(|it| it.name() == code.needs.platform)?;
        let mut names = forms_for(*kind, &code.needs.device).into_iter();
        names.find(|name| *kind == PlatformKind::Cpu || self.lowered_as(name).is_some())
    }

    /// The plan of a form. From [`Plan::VERSION`] on every form has one, so that its loss shows: a
    /// release from before plans drops them when it copies an artifact.
    pub(super) fn plan(&self, platform: &str, kernels: u32) -> Option<SectionId> {
        self.plans.get(platform).copied().filter(|_| kernels >= Plan::VERSION)
    }

    pub(super) fn lacks_plan(&self, platform: &str, kernels: u32) -> bool {
        kernels >= Plan::VERSION && !self.plans.contains_key(platform)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct LoweredRecord {
    /// A platform's name, or [`PTX_FORM`](super::forms::PTX_FORM).
    pub platform: String,
    pub kernels: u32,
    pub section: SectionId,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NativeRecord {
    pub target: String,
    pub needs: Machine,
    pub kernels: u32,
    pub memory: MemoryNeeds,
    #[serde(flatten)]
    pub contents: Contents,
    pub section: SectionId,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WeightRecord {
    pub name: String,
    #[serde(flatten)]
    pub shape: Shape,
    pub encoding: String,
    pub section: SectionId,
}

impl WeightRecord {
    /// `None` for plain weights, and for an encoding that this version does not know.
    pub fn blocks(&self) -> Option<Quantization> {
        let name = self.encoding.strip_suffix("x16")?;
        Quantization::ALL.iter().copied().find(|it| it.name() == name)
    }

    /// The shape of the array that programs take.
    pub fn stored_shape(&self) -> crate::Result<Shape> {
        Ok(self.blocks().map_or_else(
            || Ok(self.shape.clone()),
            |blocks| blocks.interleaved_shape(&self.shape),
        )?)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AssetRecord {
    pub name: String,
    pub section: SectionId,
}
