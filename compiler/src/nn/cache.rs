use zmlc_runtime::{Axis, DType, Shape};

use crate::{
    Tensor, Tree,
    error::{Fault, ensure},
    ir::Composite,
    ops::{align::line_up, axes::resized, example},
    trace::site::op,
};

/// What one layer remembers of a text: the keys and values of its positions, or a [recurrent state](Self::recurrent).
///
/// Give it to [`trace`](crate::trace()) inside [`donated`](crate::donated) and return the updated
/// one, and each call writes in place. At run time, `Executable::zeros` makes an empty one.
#[doc = example!({
    let cache = nn::KvCache::zeros(shape![s = 3, hd = 1; f64]);
    cache.update("s", Tensor::new(1), Tensor::new([[5.0]]), Tensor::new([[6.0]])).keys()
} => "[[0], [5], [0]]")]
#[derive(Debug, Clone, Tree)]
pub struct KvCache {
    /// A recurrent layer's states are here.
    pub(super) keys: Tensor,
    pub(super) values: Option<Tensor>,
    /// The arrays may hold this dtype's bits as integers.
    #[tree(skip)]
    pub(super) dtype: DType,
    /// Where a [paged](super::Step::paged) step's sequences lie in it, if not in that step's own pages.
    #[tree(skip)]
    pub(super) table: Option<Tensor>,
    /// How many of the latest positions it is sure to hold.
    #[tree(skip)]
    pub(super) window: usize,
}

/// The CPU plugin copies a donated bf16 or f8 array whole to update it, but not one of integers.
fn storage(dtype: DType) -> DType {
    match dtype {
        DType::BF16 => DType::U16,
        DType::F8E4M3FN | DType::F8E5M2 => DType::U8,
        other => other,
    }
}

pub(super) fn cast(tensor: Tensor, dtype: DType) -> Tensor {
    if tensor.dtype() == dtype { tensor } else { tensor.bitcast(dtype) }
}

impl KvCache {
    fn of(keys: Tensor, values: Option<Tensor>, dtype: DType) -> KvCache {
        KvCache { keys, values, dtype, table: None, window: usize::MAX }
    }

    /// Describes a [recurrent](super::Step::recur) layer's states as an input of a trace. The first axis of `shape` counts slots, each with one state.
    pub fn recurrent(shape: Shape) -> KvCache {
        let dtype = shape.dtype();
        KvCache::of(Tensor::placeholder(shape), None, dtype)
    }

    /// For a [paged](super::Step::paged) step, gives it a table of its own, with a row for each sequence.
    /// That has pages, or for a recurrent layer two slots: the one with the state so far, and the one to write.
    pub fn with_table(self, table: Tensor) -> KvCache {
        KvCache { table: Some(table), ..self }
    }

    /// Says that it may lack all but the latest `tokens` positions, so that attention which looks further is refused.
    pub fn with_window(self, tokens: usize) -> KvCache {
        KvCache { window: tokens, ..self }
    }

    pub(super) fn stored_values(&self) -> Result<Tensor, Fault> {
        self.values.ok_or_else(|| Fault("the cache has one array, and not keys and values".into()))
    }

    /// Describes a cache as an input of a trace. Keys and values each have `shape`.
    pub fn placeholder(shape: Shape) -> KvCache {
        let stored = Tensor::placeholder(shape.with_dtype(storage(shape.dtype())));
        KvCache::of(stored, Some(stored), shape.dtype())
    }

    /// Likewise for one whose keys are its values too, as [`Step::attend_latent`](super::Step::attend_latent) takes it.
    pub fn latent(shape: Shape) -> KvCache {
        KvCache { values: None, ..KvCache::placeholder(shape) }
    }

    /// An empty cache, made inside a program.
    #[track_caller]
    pub fn zeros(shape: Shape) -> KvCache {
        let stored = Tensor::zeros(shape.with_dtype(storage(shape.dtype())));
        KvCache::of(stored, Some(stored), shape.dtype())
    }

    /// Writes new keys and values from `position`, an integer scalar, along the sequence axis. They
    /// are converted to the cache's dtype. The caller must keep them within the cache: a position
    /// that would not fit is moved back to where it does.
    #[track_caller]
    pub fn update<'a>(
        self,
        sequence: impl Into<Axis<'a>>,
        position: Tensor,
        keys: Tensor,
        values: Tensor,
    ) -> KvCache {
        let (sequence, dtype) = (sequence.into(), self.dtype);
        let write = |old: Tensor, new: Tensor| {
            let axis = old.shape.axis(sequence)?;
            ensure!(new.rank() == old.rank(), "the update must have the cache's axes");
            let new = new.permuted(&line_up(old.shape, new.shape)?)?;
            ensure!(
                resized(new.shape, axis, old.dim(axis)).sizes().eq(old.shape.sizes()),
                "the update may differ from the cache only in its length"
            );
            let new = cast(new.convert(dtype), old.dtype());
            let updated = old.dynamic_update(new, [(axis, position)]);
            match position.dtype() == DType::I32 && !old.is_packed() {
                true => updated.stands_for(Composite::Write { axis }, &[position, new, old]),
                false => Ok(updated),
            }
        };
        let keys = op("KvCache", &[self.keys, keys], || write(self.keys, keys));
        let values = op("KvCache", &[self.keys, values], || write(self.stored_values()?, values));
        KvCache { keys, values: Some(values), ..self }
    }

    /// The keys of all positions. Those not yet written are zeros, which [`Attention::start`](super::Attention::start) hides.
    #[track_caller]
    pub fn keys(&self) -> Tensor {
        op("KvCache", &[self.keys], || Ok(cast(self.keys, self.dtype)))
    }

    /// The values of all positions.
    #[track_caller]
    pub fn values(&self) -> Tensor {
        op("KvCache", &[self.keys], || Ok(cast(self.stored_values()?, self.dtype)))
    }
}
