//! What a program is made from, and the StableHLO forms that are made from that.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use zmlc_kernel_abi::Plan;
use zmlc_runtime::{
    Bytes, CompileOptions, Executable, Platform, PlatformKind, ProductType, Role, Signature,
    internal::{self, PTX_FORM, Source},
};

use super::{Program, checks};
use crate::{
    Error, Result, cpu,
    emit::{Lowered, lower, plain_text},
    gpu::{
        self, Devices,
        cuda::trial::{self, Variants},
    },
    ir::{Calibrated, Graph},
    passes::{self, Contraction, as_written},
    sharding::partition,
    sizes::{self, mask::masked},
    stablehlo::{self, Import},
};

/// The names of the accelerators' lowered forms, and the devices that each is for.
pub(crate) const GPU_FORMS: [(&str, Devices); 4] = [
    (PTX_FORM, Devices::Ptx),
    (PlatformKind::Cuda.name(), Devices::Gpus),
    (PlatformKind::Rocm.name(), Devices::Gpus),
    (PlatformKind::Tpu.name(), Devices::Tpus),
];

#[derive(Clone)]
pub(super) enum Body {
    Traced(Arc<Traced>),
    Imported(Arc<Imported>),
    /// A traced graph whose sizes vary. Only its buckets have forms.
    Open(Arc<Graph>),
}

/// A graph, and its forms as they come to be needed.
pub(super) struct Traced {
    /// As it was traced, with a mark for each check.
    pub marked: Arc<Graph>,
    /// With what carries the checks out, in the place of the marks. If it is sharded, that of one device.
    pub graph: Arc<Graph>,
    portable: OnceLock<Lowered>,
    with_kernels: Latest,
}

pub(super) struct Imported {
    import: Import,
    with_kernels: Latest,
}

/// The latest lowered form for the CPU and for each kind of accelerator, and what it was made for: clones may differ in their weights and their precision.
type Latest = Mutex<HashMap<Option<Devices>, (Purpose, Option<WithKernels>)>>;
type Purpose = (Vec<Role>, ProductType, Arc<[Calibrated]>);

#[derive(Clone)]
struct WithKernels {
    module: Arc<Lowered>,
    version: u32,
    plan: Option<Arc<Plan>>,
    variants: Variants,
}

impl WithKernels {
    fn new(graph: Graph, version: u32, signature: &Signature) -> Result<WithKernels> {
        let module = Arc::new(lower(&graph, signature)?);
        Ok(WithKernels {
            module,
            version,
            variants: trial::variants(&graph),
            plan: graph.plan.map(Arc::new),
        })
    }
}

impl Traced {
    /// The portable form's graph.
    fn as_written(&self) -> Result<Graph> {
        as_written(passes::verified(&*self.masked()?, "tracing")?.clone(), Contraction::Forbidden)
    }

    /// Its graph, as XLA alone can compute it.
    fn masked(&self) -> Result<Cow<'_, Graph>> {
        Ok(if sizes::is_bounded(&self.graph) {
            Cow::Owned(masked(&self.graph)?)
        } else {
            Cow::Borrowed(&self.graph)
        })
    }
}

impl Imported {
    pub fn graph(&self) -> Result<&Graph> {
        self.import.graph.as_ref().map_err(|cause| Error::Invalid(cause.clone()))
    }
}

fn kept<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get().map_or_else(|| make().map(|fresh| cell.get_or_init(|| fresh)), Ok)
}

impl Program {
    pub(crate) fn traced(marked: Arc<Graph>, signature: Signature) -> Program {
        if sizes::is_open(&marked) {
            return Program {
                body: Body::Open(marked),
                signature,
                options: CompileOptions::default(),
                ranges: Arc::default(),
                limit: sizes::DEFAULT_LIMIT,
            };
        }
        let (graph, checks) = checks::lower(&marked, &signature)
            .map_or_else(|| (marked.clone(), Vec::new()), |(graph, checks)| (graph.into(), checks));
        let signature = signature.with_checks(checks);
        let mesh = signature.mesh().filter(|mesh| mesh.device_count() > 1);
        let graph =
            mesh.map_or_else(|| graph.clone(), |mesh| partition(&graph, &signature, mesh).into());
        let (portable, with_kernels) = Default::default();
        let traced = Traced { marked, graph, portable, with_kernels };
        let body = Body::Traced(Arc::new(traced));
        Program {
            body,
            signature,
            options: CompileOptions::default(),
            ranges: Arc::default(),
            limit: sizes::DEFAULT_LIMIT,
        }
    }

    pub(crate) fn graph(&self) -> &Graph {
        match &self.body {
            Body::Traced(traced) => &traced.marked,
            Body::Open(graph) => graph,
            Body::Imported(_) => panic!("it was not traced"),
        }
    }

    /// Takes a StableHLO module, as text or bytecode, from JAX or elsewhere. Its inputs are `arg0`, ...
    /// and its outputs `result0`, ... The plugin of `platform` reads it, and if that is the CPU's,
    /// the module gets the CPU kernels as a traced program does.
    pub fn from_stablehlo(code: impl Into<Bytes>, platform: &Platform) -> Result<Program> {
        let (import, signature) = stablehlo::import(code.into(), platform)?;
        let body = Body::Imported(Arc::new(Imported { import, with_kernels: Mutex::default() }));
        Ok(Program {
            body,
            signature,
            options: CompileOptions::default(),
            ranges: Arc::default(),
            limit: sizes::DEFAULT_LIMIT,
        })
    }

    /// The program of a form that an artifact stores.
    pub(crate) fn stored(source: &Source, platform: &Platform) -> Result<Program> {
        let program = Program::from_stablehlo(source.code.clone(), platform)?;
        Ok(Program { signature: source.signature.clone(), ..program })
    }

    /// An imported module with its lifted graph as the portable form too, for tests to run that.
    #[doc(hidden)]
    pub fn lifted(&self) -> Result<Program> {
        let Body::Imported(imported) = &self.body else { return Ok(self.clone()) };
        let graph = Arc::new(imported.graph()?.clone());
        Ok(Program::traced(graph, self.signature.clone()).with_options(self.options.clone()))
    }

    /// The portable module as text, without source locations. An import from bytecode has no text.
    pub fn stablehlo(&self) -> Result<String> {
        let essence = match &self.body {
            Body::Traced(traced) => return plain_text(&traced.as_written()?, &self.signature),
            Body::Imported(imported) => &imported.import.code,
            Body::Open(_) => return self.whole()?.map_or(Ok(String::new()), |it| it.stablehlo()),
        };
        match stablehlo::is_bytecode(essence) {
            true => Err(Error::Invalid(
                "the program was imported as bytecode, which zmlc cannot print".into(),
            )),
            false => Ok(String::from_utf8_lossy(essence).into_owned()),
        }
    }

    /// Compiles it for this machine, or takes it from the compile cache. If its sizes vary, one bucket holds them all.
    pub fn compile(&self, platform: &Platform) -> Result<Executable> {
        if let Some(whole) = self.whole()? {
            return whole.compile(platform);
        }
        let lowered = match platform.kernel_isa() {
            Some(_) => self.cpu_source()?,
            None => {
                let mut forms =
                    internal::forms_for(platform.kind(), &internal::architecture(platform)?);
                if forms[0] == PTX_FORM
                    && let Some(trial) = trial::source(&self.variants()?)?
                    && !internal::passes_trial(internal::compile(platform, &trial))
                {
                    forms.remove(0);
                }
                let mut sources = forms.into_iter().map(|form| self.gpu_source(form));
                sources.find_map(Result::transpose).transpose()?
            }
        };
        Ok(internal::compile(platform, &lowered.map_or_else(|| self.source(), Ok)?)?)
    }

    /// The portable form.
    pub(crate) fn source(&self) -> Result<Source> {
        Ok(match &self.body {
            Body::Open(_) => unreachable!("an open program is compiled through its buckets"),
            Body::Imported(imported) => {
                let code = &imported.import.code;
                self.sourced(&Lowered { located: code.clone(), plain: code.clone() })
            }
            Body::Traced(traced) => self
                .sourced(kept(&traced.portable, || lower(&traced.as_written()?, &self.signature))?),
        })
    }

    /// The form that calls the CPU kernels, if it has a use for any.
    pub(crate) fn cpu_source(&self) -> Result<Option<Source>> {
        self.lowered_source(None)
    }

    /// The form of this name, if it is one of [`GPU_FORMS`] and differs from those that would serve instead.
    pub(crate) fn gpu_source(&self, name: &str) -> Result<Option<Source>> {
        let devices = GPU_FORMS.iter().find(|it| it.0 == name);
        devices.map_or(Ok(None), |it| self.lowered_source(Some(it.1)))
    }

    /// Those of its CUDA kernels that are tried before they are used.
    pub(crate) fn variants(&self) -> Result<Variants> {
        Ok(self.lowered(Some(Devices::Ptx))?.map(|form| form.variants).unwrap_or_default())
    }

    fn lowered_source(&self, devices: Option<Devices>) -> Result<Option<Source>> {
        Ok(self.lowered(devices)?.map(|form| Source {
            kernels: form.version,
            plan: form.plan.clone(),
            ..self.sourced(&form.module)
        }))
    }

    /// For these accelerators, or else for the CPU.
    fn lowered(&self, devices: Option<Devices>) -> Result<Option<WithKernels>> {
        let latest = match &self.body {
            _ if !self.options.allows_kernels() => return Ok(None),
            Body::Traced(traced) => &traced.with_kernels,
            Body::Imported(imported) => &imported.with_kernels,
            Body::Open(_) => return Ok(None),
        };
        let roles = self.signature.parameters().iter().map(|it| it.role).collect();
        let purpose = (roles, self.precision(), self.ranges.clone());
        let mut latest = latest.lock().unwrap_or_else(PoisonError::into_inner);
        if latest.get(&devices).is_none_or(|(known, _)| *known != purpose) {
            latest.insert(devices, (purpose, self.with_kernels(devices)?));
        }
        Ok(latest[&devices].1.clone())
    }

    fn with_kernels(&self, devices: Option<Devices>) -> Result<Option<WithKernels>> {
        let (signature, products, ranges) =
            (&self.signature, self.precision(), self.ranges.clone());
        if products == ProductType::Fp8 && signature.device_count() > 1 {
            return Err(Error::Invalid("a sharded program cannot have the precision fp8, since its weights are not derived".into()));
        }
        let select = |graph| {
            let graph = Graph { products, ranges: ranges.clone(), ..graph };
            match devices {
                Some(devices) => gpu::lower(graph, devices),
                None => cpu::lower(graph),
            }
        };
        let imported = match &self.body {
            Body::Imported(imported) => imported,
            Body::Open(_) => return Ok(None),
            Body::Traced(traced) => {
                let mut lowered = select((*traced.graph).clone())?;
                if lowered.as_ref().is_some_and(|it| sizes::is_bounded(&it.0)) {
                    lowered = select(traced.masked()?.into_owned())?;
                }
                let Some((graph, version)) = lowered else { return Ok(None) };
                // On a GPU, decoding blocks is bound by its arithmetic, and counts on contraction.
                let contraction =
                    if devices.is_some() { Contraction::Allowed } else { Contraction::Forbidden };
                return WithKernels::new(as_written(graph, contraction)?, version, signature)
                    .map(Some);
            }
        };
        let form = imported.graph().and_then(|graph| {
            let lowered = select(stablehlo::with_weights_last(graph, signature))?;
            let Some((mut graph, version)) = lowered else { return Ok(None) };
            stablehlo::restore_order(&mut graph, signature);
            WithKernels::new(graph, version, signature).map(Some)
        });
        // XLA can always compile the module as it came. The CPU's form says why for all of them.
        form.or_else(|cause| {
            if devices.is_none() {
                tracing::warn!("the imported module gets no kernels: {cause}");
            }
            Ok(None)
        })
    }

    fn sourced(&self, Lowered { located, plain }: &Lowered) -> Source {
        let (signature, options) = (self.signature.clone(), self.options.clone());
        Source {
            code: located.clone(),
            essence: plain.clone(),
            signature,
            options,
            kernels: 0,
            plan: None,
        }
    }
}
