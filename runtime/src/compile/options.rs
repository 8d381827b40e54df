//! XLA's compile options, and their encoding as a `CompileOptionsProto`.

use std::{collections::BTreeMap, fmt, path::Path, str::FromStr};

use prost::Message;
use serde::{Deserialize, Serialize};

use crate::{Error, PlatformKind, plugins::Plugin};

/// The value of an XLA flag. Converts from `bool`, `i64` and strings.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum XlaFlag {
    Bool(bool),
    Int(i64),
    Text(String),
}

impl From<bool> for XlaFlag {
    fn from(value: bool) -> XlaFlag {
        XlaFlag::Bool(value)
    }
}

impl From<i64> for XlaFlag {
    fn from(value: i64) -> XlaFlag {
        XlaFlag::Int(value)
    }
}

impl From<&str> for XlaFlag {
    fn from(value: &str) -> XlaFlag {
        XlaFlag::Text(value.to_owned())
    }
}

/// What products and convolutions multiply. Floats are summed in f32, and integers exactly.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ProductType {
    /// As [`F32`](Self::F32), but a decoder whose weights are bf16 reads its prompts in bf16.
    #[default]
    Auto,
    /// No float is rounded to less than f32.
    F32,
    /// Weights, and what is multiplied by them, are rounded to bf16 wherever that is faster.
    BF16,
    /// Weights are rounded to f16 wherever that is faster.
    F16,
    /// Weights, and what is multiplied by them, are rounded to 8-bit integers wherever that is faster.
    Int8,
    /// On a GPU, the large matrices between layers, and what is multiplied by them, are rounded to fp8. Elsewhere as [`Auto`](Self::Auto).
    Fp8,
}

impl ProductType {
    fn is_default(&self) -> bool {
        *self == ProductType::default()
    }
}

impl fmt::Display for ProductType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::F32 => "f32",
            Self::BF16 => "bf16",
            Self::F16 => "f16",
            Self::Int8 => "int8",
            Self::Fp8 => "fp8",
        })
    }
}

impl FromStr for ProductType {
    type Err = Error;

    fn from_str(name: &str) -> Result<ProductType, Error> {
        let known = [Self::Auto, Self::F32, Self::BF16, Self::F16, Self::Int8, Self::Fp8]
            .into_iter()
            .find(|it| it.to_string() == name);
        known.ok_or_else(|| {
            Error::Unsupported(format!(
                "there is no precision {name:?}; choose f32, bf16, f16, int8, fp8 or auto"
            ))
        })
    }
}

/// The devices that one of an entry's buckets is for, where others serve the rest. An artifact has code only for those.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MeantFor {
    /// Every device.
    #[default]
    All,
    /// The CPU, with zmlc's kernels. An artifact that is built without them leaves the bucket out.
    CpuKernels,
    /// Every device that the entry's buckets for [`CpuKernels`](Self::CpuKernels) do not serve.
    Others,
    /// Accelerators. An artifact that has none as a target, or that is built without kernels, leaves the bucket out.
    Accelerators,
}

impl MeantFor {
    /// Whether that includes a platform of this kind, which may or may not have `kernels`.
    pub fn includes(self, kind: PlatformKind, kernels: bool) -> bool {
        match self {
            MeantFor::All => true,
            MeantFor::CpuKernels => kind == PlatformKind::Cpu && kernels,
            MeantFor::Others => !MeantFor::CpuKernels.includes(kind, kernels),
            MeantFor::Accelerators => kind != PlatformKind::Cpu,
        }
    }

    fn is_all(&self) -> bool {
        *self == MeantFor::All
    }
}

/// How XLA compiles a program. An artifact records these, and compiles with them again if it must.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CompileOptions {
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    xla_flags: BTreeMap<String, XlaFlag>,
    #[serde(default, skip_serializing_if = "ProductType::is_default")]
    precision: ProductType,
    #[serde(default, skip_serializing_if = "MeantFor::is_all")]
    meant_for: MeantFor,
    /// It acts while lowering, so an artifact need not record it.
    #[serde(skip)]
    no_kernels: bool,
    #[serde(skip)]
    debug_options: Option<Vec<u8>>,
}

impl CompileOptions {
    /// Whether a program may use zmlc's CPU kernels, and its lowering for GPUs. The default is true. Without them
    /// it runs as XLA compiles its portable form, which is slower and never rounds activations to 8 or 16 bits.
    pub fn kernels(self, enabled: bool) -> Self {
        Self { no_kernels: !enabled, ..self }
    }

    /// Trades exactness for speed. The default is [`ProductType::Auto`].
    pub fn precision(self, precision: ProductType) -> Self {
        Self { precision, ..self }
    }

    /// Limits the targets for which an artifact compiles the program.
    pub fn meant_for(self, meant_for: MeantFor) -> Self {
        Self { meant_for, ..self }
    }

    /// What [`meant_for`](Self::meant_for) set.
    pub fn devices(&self) -> MeantFor {
        self.meant_for
    }

    #[doc(hidden)]
    pub fn product_type(&self) -> ProductType {
        self.precision
    }

    #[doc(hidden)]
    pub fn allows_kernels(&self) -> bool {
        !self.no_kernels
    }

    /// Sets one of XLA's flags, overriding zmlc's own choice. An unknown name fails the compile.
    pub fn xla_flag(mut self, name: impl Into<String>, value: impl Into<XlaFlag>) -> Self {
        self.xla_flags.insert(name.into(), value.into());
        self
    }

    /// With the defaults for a GPU that is not there, on which XLA can time nothing.
    pub(crate) fn without_a_gpu(&self) -> CompileOptions {
        let mut options = self.clone();
        // Products go to the vendor's library. Triton's untimed ones are slow, and wrong in int8.
        options
            .xla_flags
            .entry("xla_gpu_enable_triton_gemm".into())
            .or_insert(XlaFlag::Bool(false));
        options
    }

    /// `level` limits CPU code to an x86-64 level. A sharded program is for the `devices` with these ids.
    pub(crate) fn encode(
        &self,
        plugin: &Plugin,
        platform: PlatformKind,
        level: Option<u8>,
        devices: &[i64],
    ) -> Vec<u8> {
        let mut flags = defaults(plugin, platform);
        // XLA's list of what joins a CUDA graph, and convolutions. A sharded program keeps XLA's, whose name for collectives differs between releases.
        if platform == PlatformKind::Cuda && devices.len() < 2 {
            let kinds = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,DYNAMIC_SLICE_FUSION,CONVOLUTION";
            flags = flags.xla_flag("xla_gpu_enable_command_buffer", kinds);
        }
        flags.xla_flags.extend(self.xla_flags.clone());
        if let Some(level) = level {
            flags = flags.xla_flag("xla_cpu_max_isa", if level >= 3 { "AVX2" } else { "SSE4_2" });
        }
        let encode = |flag| match flag {
            XlaFlag::Text(text) => OverrideProto { text: Some(text), ..OverrideProto::default() },
            XlaFlag::Bool(flag) => OverrideProto { flag: Some(flag), ..OverrideProto::default() },
            XlaFlag::Int(int) => OverrideProto { int: Some(int), ..OverrideProto::default() },
        };
        encode_with(
            flags.xla_flags.into_iter().map(|(name, flag)| (name, encode(flag))).collect(),
            self.debug_options.clone(),
            devices,
        )
    }
}

/// Passes LLVM one of its own options. No flag can, so this replaces XLA's whole `DebugOptions`
/// message, whose other fields `debug_options` supplies from an earlier compile.
pub fn with_llvm_option(
    options: CompileOptions,
    debug_options: &[u8],
    name: &str,
    value: &str,
) -> CompileOptions {
    let added = DebugProto { backend_options: [(name.to_owned(), value.to_owned())].into() };
    // Two messages in a row read as one.
    CompileOptions {
        debug_options: Some([debug_options, &added.encode_to_vec()].concat()),
        ..options
    }
}

/// What replaces an executable's own options as it loads, unless it is empty. It was compiled with `known`.
pub(crate) fn encode_for_loading(
    (plugin, platform): (&Plugin, PlatformKind),
    known: Option<&CompileOptions>,
    devices: &[i64],
) -> Vec<u8> {
    match known {
        // A GPU's command buffers are formed only now, by its flags.
        Some(options) if platform != PlatformKind::Cpu => {
            options.encode(plugin, platform, None, devices)
        }
        None if platform != PlatformKind::Cpu && devices.is_empty() => Vec::new(),
        // XLA copies the options at every call, and the CPU's flags have done their work.
        _ => encode_with(BTreeMap::new(), None, devices),
    }
}

/// Has XLA write the module to `folder`, and then stop: it refuses partitions without a partitioner.
pub(crate) fn encode_for_parsing(folder: &str) -> Vec<u8> {
    let text = |text: &str| OverrideProto { text: Some(text.into()), ..OverrideProto::default() };
    let flag = |flag| OverrideProto { flag: Some(flag), ..OverrideProto::default() };
    let overrides = [
        ("xla_dump_to", text(folder)),
        ("xla_dump_hlo_as_proto", flag(true)),
        // `XLA_FLAGS` may have set these.
        ("xla_dump_hlo_module_re", text(".*")),
        ("xla_dump_compress_protos", flag(false)),
    ];
    let overrides = overrides.map(|(name, value)| (name.to_owned(), value)).into();
    let build = BuildProto { spmd: false, shardy: false, ..build(&[0; 2]) };
    OptionsProto { build: Some(build), any_device: false, overrides }.encode_to_vec()
}

fn encode_with(
    overrides: BTreeMap<String, OverrideProto>,
    debug_options: Option<Vec<u8>>,
    devices: &[i64],
) -> Vec<u8> {
    let build = BuildProto { debug_options, ..build(devices) };
    OptionsProto { any_device: !build.spmd, build: Some(build), overrides }.encode_to_vec()
}

fn build(devices: &[i64]) -> BuildProto {
    let (partitions, sharded) = (devices.len().max(1), devices.len() > 1);
    let assignment = sharded.then(|| AssignmentProto {
        replicas: 1,
        partitions: partitions as i32,
        devices: devices.iter().map(|&id| PartitionProto { replica_devices: vec![id] }).collect(),
    });
    let partitions = partitions as i64;
    BuildProto {
        device_ordinal: -1,
        debug_options: None,
        replicas: 1,
        partitions,
        spmd: sharded,
        assignment,
        shardy: sharded,
    }
}

fn defaults(plugin: &Plugin, platform: PlatformKind) -> CompileOptions {
    // Otherwise the weights of products that share an input are joined at every call.
    let gpu = CompileOptions::default().xla_flag("xla_gpu_dot_merger_threshold_mb", 0);
    match platform {
        PlatformKind::Cpu => CompileOptions::default()
            // The CPU plugin folds some gathers to wrong values.
            .xla_flag("xla_disable_hlo_passes", "constant_folding")
            // Otherwise `max` and `min` drop NaN.
            .xla_flag("xla_cpu_enable_fast_min_max", false)
            // Otherwise a donated buffer that is both updated and read is copied whole.
            .xla_flag("xla_cpu_copy_insertion_use_region_analysis", true),
        PlatformKind::Cuda => {
            // Otherwise a `ptxas` on `PATH` comes before the one that was installed with the plugin.
            let tools = plugin.cuda_toolkit();
            let tools = tools.as_deref().and_then(Path::to_str).into_iter();
            tools.fold(gpu, |it, folder| it.xla_flag("xla_gpu_cuda_data_dir", folder))
        }
        PlatformKind::Rocm => gpu,
        _ => CompileOptions::default(),
    }
}

#[derive(Message)]
struct OptionsProto {
    #[prost(message, optional, tag = "3")]
    build: Option<BuildProto>,
    /// `compile_portable_executable`: the device is chosen at each call.
    #[prost(bool, tag = "4")]
    any_device: bool,
    #[prost(btree_map = "string, message", tag = "7")]
    overrides: BTreeMap<String, OverrideProto>,
}

#[derive(Message)]
struct BuildProto {
    #[prost(int64, tag = "1")]
    device_ordinal: i64,
    #[prost(bytes, optional, tag = "3")]
    debug_options: Option<Vec<u8>>,
    #[prost(int64, tag = "4")]
    replicas: i64,
    #[prost(int64, tag = "5")]
    partitions: i64,
    #[prost(bool, tag = "6")]
    spmd: bool,
    #[prost(message, optional, tag = "9")]
    assignment: Option<AssignmentProto>,
    #[prost(bool, tag = "19")]
    shardy: bool,
}

#[derive(Message)]
struct DebugProto {
    #[prost(btree_map = "string, string", tag = "500")]
    backend_options: BTreeMap<String, String>,
}

#[derive(Message)]
struct AssignmentProto {
    #[prost(int32, tag = "1")]
    replicas: i32,
    #[prost(int32, tag = "2")]
    partitions: i32,
    #[prost(message, repeated, tag = "3")]
    devices: Vec<PartitionProto>,
}

#[derive(Message)]
struct PartitionProto {
    #[prost(int64, repeated, tag = "1")]
    replica_devices: Vec<i64>,
}

#[derive(PartialEq, Message)]
struct OverrideProto {
    #[prost(string, optional, tag = "1")]
    text: Option<String>,
    #[prost(bool, optional, tag = "2")]
    flag: Option<bool>,
    #[prost(int64, optional, tag = "3")]
    int: Option<i64>,
}
