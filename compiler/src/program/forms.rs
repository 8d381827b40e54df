//! What a program is made from, and the StableHLO forms that are made from that.

use std::borrow::Cow;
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
    gpu,
    ir::{Calibrated, Graph},
    passes::{self, Contraction, as_written},
    sizes::{self, mask::masked},
    stablehlo::{self, Import},
};

/// The names of the GPUs' lowered forms. The last two have the same code.
pub(crate) const GPU_FORMS: [&str; 3] =
    [PTX_FORM, PlatformKind::Cuda.name(), PlatformKind::Rocm.name()];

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
    /// With what carries the checks out, in the place of the marks.
    pub graph: Arc<Graph>,
    portable: OnceLock<Lowered>,
    with_kernels: Latest,
    for_gpus: OnceLock<Option<Lowered>>,
    with_ptx: OnceLock<Option<Lowered>>,
}

pub(super) struct Imported {
    import: Import,
    with_kernels: Latest,
}

/// The latest form with kernels, and what it was made for: clones may differ in their weights and their precision.
type Latest = Mutex<Option<(Purpose, Option<WithKernels>)>>;
type Purpose = (Vec<Role>, ProductType, Arc<[Calibrated]>);

#[derive(Clone)]
struct WithKernels {
    module: Arc<Lowered>,
    version: u32,
    plan: Option<Arc<Plan>>,
}

impl WithKernels {
    fn new(graph: Graph, version: u32, signature: &Signature) -> Result<WithKernels> {
        let module = Arc::new(lower(&graph, signature)?);
        Ok(WithKernels { module, version, plan: graph.plan.map(Arc::new) })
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
    fn graph(&self) -> Result<&Graph> {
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
        let (portable, with_kernels, for_gpus, with_ptx) = Default::default();
        let traced = Traced { marked, graph, portable, with_kernels, for_gpus, with_ptx };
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
                let forms =
                    internal::forms_for(platform.kind(), &internal::architecture(platform)?);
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
        if !self.options.allows_kernels() || self.signature.device_count() > 1 {
            return Ok(None);
        }
        let latest = match &self.body {
            Body::Traced(traced) => &traced.with_kernels,
            Body::Imported(imported) => &imported.with_kernels,
            Body::Open(_) => return Ok(None),
        };
        let roles = self.signature.parameters().iter().map(|it| it.role).collect();
        let purpose = (roles, self.precision(), self.ranges.clone());
        let mut latest = latest.lock().unwrap_or_else(PoisonError::into_inner);
        let form = match &*latest {
            Some((known, form)) if *known == purpose => form.clone(),
            _ => latest.insert((purpose, self.with_kernels()?)).1.clone(),
        };
        Ok(form.map(|form| Source {
            kernels: form.version,
            plan: form.plan.clone(),
            ..self.sourced(&form.module)
        }))
    }

    fn with_kernels(&self) -> Result<Option<WithKernels>> {
        let (signature, products, ranges) =
            (&self.signature, self.precision(), self.ranges.clone());
        let select = |graph| cpu::lower(Graph { products, ranges: ranges.clone(), ..graph });
        let imported = match &self.body {
            Body::Imported(imported) => imported,
            Body::Open(_) => return Ok(None),
            Body::Traced(traced) => {
                let mut lowered = select((*traced.graph).clone())?;
                if lowered.as_ref().is_some_and(|it| sizes::is_bounded(&it.0)) {
                    lowered = select(traced.masked()?.into_owned())?;
                }
                let Some((graph, version)) = lowered else { return Ok(None) };
                let graph = as_written(graph, Contraction::Forbidden)?;
                return WithKernels::new(graph, version, signature).map(Some);
            }
        };
        let form = imported.graph().and_then(|graph| {
            let lowered = select(stablehlo::with_weights_last(graph, signature))?;
            let Some((mut graph, version)) = lowered else { return Ok(None) };
            stablehlo::restore_order(&mut graph, signature);
            WithKernels::new(graph, version, signature).map(Some)
        });
        // XLA can always compile the module as it came.
        form.or_else(|cause| {
            tracing::warn!("the imported module gets no CPU kernels: {cause}");
            Ok(None)
        })
    }

    /// The form of this name, if it is one of [`GPU_FORMS`] and differs from those that would serve instead.
    pub(crate) fn gpu_source(&self, name: &str) -> Result<Option<Source>> {
        let Body::Traced(traced) = &self.body else { return Ok(None) };
        let (cell, pass): (_, fn(&Graph) -> _) = match name {
            _ if !self.options.allows_kernels() || !GPU_FORMS.contains(&name) => return Ok(None),
            PTX_FORM if self.signature.device_count() > 1 => return Ok(None),
            PTX_FORM => (&traced.with_ptx, gpu::cuda::lower),
            _ => (&traced.for_gpus, gpu::lower),
        };
        // Decoding blocks is bound by its arithmetic, and counts on contraction.
        let emit = |graph| lower(&as_written(graph, Contraction::Allowed)?, &self.signature);
        let form = kept(cell, || pass(&*traced.masked()?)?.map(emit).transpose())?;
        Ok(form.as_ref().map(|form| self.sourced(form)))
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
