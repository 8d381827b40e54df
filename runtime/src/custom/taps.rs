//! Recording values from inside a program.

use std::{
    collections::HashMap,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use serde::{Deserialize, Serialize};
use zmlc_ffi::internal::download;

use super::{AnyIn, CustomOp, Gpu, GpuCall, OpError, TapReport, TapTable, Tolerance};
use crate::{Array, Result, Weights};

/// Collects the values of `Tensor::tap` from a program made by `trace_with_taps`. Clones share them.
///
/// Bind a clone with [`bind_op`](crate::Executable::bind_op), call the program, then [`compare`](Taps::compare).
#[derive(Debug, Clone, Default)]
pub struct Taps(Arc<Mutex<Vec<(Tap, Array)>>>);

/// Where a tap stands in its program.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Tap {
    /// A `#` segment stands for the number of times that this tap has run before.
    pub name: String,
    /// The tap's rank in tracing order. XLA does not keep that order.
    pub order: usize,
    /// The `order` of the first tap of the outermost loop around this one, or else its own.
    pub group: usize,
}

impl CustomOp for Taps {
    const NAME: &'static str = "zmlc.tap";
    const SIDE_EFFECTS: bool = true;
    const GPUS: &'static [Gpu] = &[Gpu::Cuda];
    type Inputs<'a> = AnyIn<'a>;
    type Outputs<'a> = ();
    type Attributes = Tap;

    fn cpu(&self, value: AnyIn<'_>, (): (), tap: Tap) -> Result<(), OpError> {
        let value = value.to_array()?;
        self.records().push((tap, value));
        Ok(())
    }

    fn gpu(&self, call: GpuCall, tap: Tap) -> Result<(), OpError> {
        let value = download(&call, 0)?;
        self.records().push((tap, value));
        Ok(())
    }
}

impl Taps {
    /// An empty collector.
    pub fn new() -> Taps {
        Taps::default()
    }

    fn records(&self) -> MutexGuard<'_, Vec<(Tap, Array)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Forgets what was recorded, ready for another call.
    pub fn clear(&self) {
        self.records().clear();
    }

    /// The recorded values in program order. A name that comes again gets `#1`, `#2`, ... added.
    pub fn values(&self) -> Vec<(String, Array)> {
        fn count<K: std::hash::Hash + Eq>(counts: &mut HashMap<K, usize>, key: K) -> usize {
            *counts.entry(key).and_modify(|count| *count += 1).or_default()
        }
        let (mut runs, mut uses) = (HashMap::new(), HashMap::new());
        let mut records: Vec<_> = self
            .records()
            .iter()
            .map(|(tap, value)| (count(&mut runs, tap.order), tap.clone(), value.clone()))
            .collect();
        records.sort_by_key(|(run, tap, _)| (tap.group, *run, tap.order));
        let name = |(run, tap, value): (usize, Tap, Array)| {
            let segments: Vec<String> = tap
                .name
                .split('.')
                .map(|part| if part == "#" { run.to_string() } else { part.into() })
                .collect();
            let name = segments.join(".");
            match count(&mut uses, name.clone()) {
                0 => (name, value),
                repeat => (format!("{name}#{repeat}"), value),
            }
        };
        records.into_iter().map(name).collect()
    }

    /// Compares each tap with the tensor of the same name in a weights file, and fails at the first
    /// that differs. Dtypes, and axes of size 1, need not agree. Having no name in common is an error.
    pub fn compare(&self, reference: impl AsRef<Path>, tolerance: Tolerance) -> Result<TapReport> {
        self.table(reference, "", tolerance)?.check()
    }

    /// Like [`compare`](Self::compare), but measures every tap, however far it is from its reference.
    ///
    /// `prefix` is a dotted path that either the file's names or the taps' have and the others lack.
    pub fn table(
        &self,
        reference: impl AsRef<Path>,
        prefix: &str,
        tolerance: Tolerance,
    ) -> Result<TapTable> {
        TapTable::new(self.values(), &Weights::open(reference)?, prefix, tolerance)
    }
}
