//! Calling an entry with whatever shapes its buckets and declarations allow.

use std::{
    borrow::Cow,
    collections::HashMap,
    fmt,
    sync::{Arc, OnceLock},
};

use zmlc_shape::{AlignedBytes, Escaped};

use super::{
    Bucket, Declaration, Entry, LoadedArtifact,
    schedule::{Piece, Schedule},
};
use crate::{
    Arg, Array, Buffer, Error, Executable, Parameter, Result, Role, Shape, Signature, Value,
    call::arg::Given,
    data::{layout::Layout, window},
};

/// An [`Entry`] of a [`LoadedArtifact`], whose calls pick their own buckets. Clones share it.
///
/// ```no_run
/// use zmlc_runtime::{Arg, Array, Artifact, Platform, shape};
///
/// let model = Artifact::open("model.zmlc")?.load(&Platform::auto()?).entry_point("main")?;
/// let images = Array::zeros(shape![5, 3, 224, 224; f32])?;
/// let logits = model.call(Arg::named([("pixel_values", &images)]))?.get("logits")?.to_array()?;
/// # Ok::<(), zmlc_runtime::Error>(())
/// ```
#[derive(Clone)]
pub struct LoadedEntry {
    artifact: LoadedArtifact,
    index: usize,
    families: Arc<[Family]>,
    /// For each bucket, once it is loaded. Asking the artifact would show in a small call.
    loaded: Arc<[OnceLock<Executable>]>,
}

/// The buckets whose inputs have the same names. An entry that has dimensions has one family.
struct Family {
    /// Its leaves count the inputs.
    inputs: Layout,
    buckets: Vec<usize>,
}

impl LoadedArtifact {
    /// The entry with this name, for calls that pick their bucket. It loads nothing yet, but
    /// fails if the entry lacks its weights or a custom op.
    pub fn entry_point(&self, name: &str) -> Result<LoadedEntry> {
        let entry = self.artifact().entry(name)?;
        let (mut families, mut known) = (Vec::new(), HashMap::new());
        for bucket in entry.buckets() {
            self.check_bindings(bucket, false)?;
            let names: Vec<&str> = bucket.signature().inputs().map(|it| &*it.name).collect();
            let at = *known.entry(names.clone()).or_insert(families.len());
            if at == families.len() {
                let inputs = Layout::new(names.into_iter().zip(0..)).map_err(Error::Signature)?;
                families.push(Family { inputs, buckets: Vec::new() });
            }
            families[at].buckets.push(bucket.index);
        }
        let loaded = entry.buckets().map(|_| OnceLock::new()).collect();
        Ok(LoadedEntry {
            artifact: self.clone(),
            index: entry.index,
            families: families.into(),
            loaded,
        })
    }
}

impl LoadedEntry {
    /// Its name, buckets and dimensions.
    pub fn entry(&self) -> Entry<'_> {
        Entry { artifact: self.artifact.artifact(), index: self.index }
    }

    /// Loads every bucket now, so that no call has to.
    pub fn preload(&self) -> Result<()> {
        (0..self.entry().buckets().len()).try_for_each(|bucket| self.load(bucket).map(drop))
    }

    /// Runs the bucket that has the shapes of `args`, as [`Executable::call`] does, and copies nothing.
    ///
    /// An entry with ranges takes any sizes within those. In any other, if there is no such bucket, its [`Declaration`]s apply: inputs are padded to the smallest bucket
    /// that holds them, or else split, and the results have the sizes that were given. An array that
    /// changes its size passes through the host. A bucket is loaded when it is first needed.
    pub fn call<'a>(&self, args: impl Into<Arg<'a>>) -> Result<Value> {
        let (entry, args) = (self.entry(), args.into());
        if entry.is_fixed() {
            return self.load(0)?.call(args);
        }
        if entry.has_ranges() {
            return self.call_ranged(args);
        }
        let mut failure = None;
        for family in self.families.iter() {
            let signature = &entry.record().buckets[family.buckets[0]].signature;
            let shapes: Vec<Shape> = match args.lend().flatten(&family.inputs, signature) {
                Ok(given) => given.iter().map(|it| it.shape().clone()).collect(),
                Err(error) => {
                    failure.get_or_insert(error);
                    continue;
                }
            };
            if let Some(bucket) = entry.table().exact(&family.buckets, &shapes) {
                return self.load(bucket)?.call(args);
            }
            match entry.table().schedule(&family.buckets, &shapes) {
                Some(schedule) => {
                    return self.run(
                        &schedule,
                        signature,
                        args.flatten(&family.inputs, signature)?,
                    );
                }
                None => failure = Some(entry.misfit(&family.buckets, &shapes, true)),
            }
        }
        Err(failure.expect("an entry has a bucket"))
    }

    /// A size that follows the data may pass the limit of the smallest bucket. The call is then made again in one that holds it.
    fn call_ranged(&self, args: Arg<'_>) -> Result<Value> {
        let entry = self.entry();
        let given = args.flatten(&self.families[0].inputs, entry.largest().signature())?;
        let shapes = Vec::from_iter(given.iter().map(Given::shape));
        let mut bucket = entry.ranged(&shapes, 0)?;
        if bucket.signature().varying().is_none_or(|it| it.limit.is_none()) {
            return self.load(bucket.index)?.call(Vec::from_iter(given.into_iter().map(Arg::leaf)));
        }
        loop {
            let lent =
                bucket.signature().inputs().zip(&given).map(|(input, it)| match input.role {
                    Role::Donated => Ok(Arg::from(it.to_array()?)),
                    _ => Ok(Arg::leaf(it.lend())),
                });
            let outcome = self.load(bucket.index)?.call(lent.collect::<Result<Vec<_>>>()?);
            let Err(Error::Limit { op, size, .. }) = outcome else { return outcome };
            match entry.ranged(&shapes, size as usize) {
                Ok(next) if next.index > bucket.index => bucket = next,
                _ => {
                    let limit =
                        entry.largest().signature().varying().and_then(|it| it.limit).unwrap_or(0)
                            as u64;
                    return Err(Error::Limit { op, size, limit });
                }
            }
        }
    }

    /// Loads what a call with these inputs would run, or refuses their shapes as it would. They are in the order of `like`.
    pub(crate) fn prepare(&self, like: &Signature, shapes: &[Shape]) -> Result<()> {
        let entry = self.entry();
        if entry.has_ranges() {
            return self.load(entry.bucket_for(shapes)?.index).map(drop);
        }
        let is_alike = |family: &&Family| {
            let signature = &entry.record().buckets[family.buckets[0]].signature;
            signature.inputs().map(|it| &it.name).eq(like.inputs().map(|it| &it.name))
        };
        let buckets = self.families.iter().find(is_alike).map_or(&[][..], |it| &it.buckets);
        if let Some(bucket) = entry.table().exact(buckets, shapes) {
            return self.load(bucket).map(drop);
        }
        let schedule = entry.table().schedule(buckets, shapes);
        let schedule = schedule.ok_or_else(|| entry.misfit(buckets, shapes, true))?;
        schedule.pieces().try_for_each(|piece| self.load(piece.bucket).map(drop))
    }

    fn load(&self, index: usize) -> Result<&Executable> {
        let (known, bucket) = (&self.loaded[index], Bucket { entry: self.entry(), index });
        known
            .get()
            .map_or_else(|| self.artifact.bucket(bucket).map(|it| known.get_or_init(|| it)), Ok)
    }

    /// The zeros that pad a piece can make a divisor zero, or put a computed index out of range.
    /// So a fault counts only if it stays when copies of real positions take their place.
    fn call_piece(&self, piece: &Piece, parts: Vec<Given<'_>>) -> Result<Value> {
        fn named<'a>(signature: &Signature, parts: Vec<Given<'a>>) -> Arg<'a> {
            let names = signature.inputs().map(|input| &input.name);
            Arg::named(names.zip(parts.into_iter().map(Arg::leaf)))
        }
        let (executable, table) = (self.load(piece.bucket)?, self.entry().table());
        let (signature, window) =
            (executable.signature(), |at| piece.window(table, &table.inputs, at));
        let is_padded = |(at, part): (usize, &Given<'_>)| {
            !window(at).iter().map(|it| it.1).eq(part.shape().sizes())
        };
        if !signature.has_flag() || !parts.iter().enumerate().any(is_padded) {
            return executable.call(named(signature, parts));
        }
        // A second run needs what the first would consume.
        let keep = |(input, part): (&Parameter, _)| match (input.role, part) {
            (Role::Donated, Given::Moved(buffer)) => {
                Ok(Given::Host(Cow::Owned(buffer.to_array()?)))
            }
            (_, part) => Ok(part),
        };
        let parts = signature.inputs().zip(parts).map(keep).collect::<Result<Vec<_>>>()?;
        let lent = parts.iter().map(Given::lend).collect();
        let (results, outcome) = executable.call_despite_faults(named(signature, lent))?;
        if let Err(Error::Check { .. }) = outcome {
            let extended = parts.iter().enumerate().map(|(at, part)| match part {
                Given::Host(array) => {
                    Ok(Given::Host(Cow::Owned(window::extend_edges(array, &window(at))?)))
                }
                _ => Ok(part.lend()),
            });
            executable.call(named(signature, extended.collect::<Result<_>>()?))?;
            return Ok(results);
        }
        outcome.map(|()| results)
    }

    fn run(
        &self,
        schedule: &Schedule<'_>,
        signature: &Signature,
        mut given: Vec<Given<'_>>,
    ) -> Result<Value> {
        // A padded copy could be consumed, but whether a call is valid should not depend on its sizes.
        let mut pairs = signature.inputs().zip(&given);
        if let Some((input, _)) =
            pairs.find(|(input, it)| input.role == Role::Donated && matches!(it, Given::Lent(_)))
        {
            return Err(Error::LentDonation { name: input.name.clone() });
        }
        let shapes = schedule.results();
        shapes.iter().try_for_each(Shape::validate)?;
        let mut results: Vec<Option<Buffer>> = shapes.iter().map(|_| None).collect();
        let zeros = |shape: &Shape| AlignedBytes::zeroed(shape.byte_size());
        let mut joined: Vec<AlignedBytes> = shapes.iter().map(zeros).collect::<Result<_, _>>()?;

        let (entry, is_split) = (self.entry(), schedule.is_split());
        let table = entry.table();
        if is_split {
            // What is cut into pieces is downloaded once.
            for (at, whole) in given.iter_mut().enumerate() {
                let is_cut = |axis| table.flexible(&table.inputs, (at, axis)).is_some();
                if (0..whole.shape().rank()).any(is_cut) {
                    *whole = Given::Host(Cow::Owned(whole.to_array()?));
                }
            }
        }
        let has_work = shapes.is_empty() || shapes.iter().any(|shape| !shape.is_empty());
        for piece in schedule.pieces().take_while(|_| has_work) {
            let wholes: Vec<Given<'_>> = match is_split {
                true => given.iter().map(Given::lend).collect(),
                false => std::mem::take(&mut given),
            };
            let parts = wholes.into_iter().enumerate().map(|(at, it)| entry.part(&piece, at, it));
            let mut value = self.call_piece(&piece, parts.collect::<Result<_>>()?)?;
            for (at, output) in signature.outputs().iter().enumerate() {
                let buffer = value.take(&output.name)?.into_buffer()?;
                if !is_split && buffer.shape().same_type(&shapes[at]) {
                    results[at] = Some(buffer);
                } else {
                    let window = piece.window(table, &table.outputs, at);
                    window::insert(&mut joined[at], &shapes[at], &window, &buffer.to_array()?);
                }
            }
        }

        let device = self.artifact.device();
        Value::from_layout(&signature.layouts()?.1, &mut |at| match results[at].take() {
            Some(buffer) => Ok(buffer),
            None => {
                let bytes = std::mem::replace(&mut joined[at], AlignedBytes::zeroed(0)?);
                device.upload(&Array::from_bytes(shapes[at].clone(), bytes)?)
            }
        })
    }
}

impl fmt::Debug for LoadedEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LoadedEntry({})", Escaped(self.entry().name()))
    }
}

impl<'a> Entry<'a> {
    /// Whether it takes only one list of shapes.
    fn is_fixed(self) -> bool {
        self.buckets().len() == 1
            && self.dimensions().iter().all(|it| it.declared == Declaration::Exact)
    }

    /// What the bucket of `piece` takes for the input at `at`.
    fn part<'g>(self, piece: &Piece, at: usize, whole: Given<'g>) -> Result<Given<'g>> {
        let table = self.table();
        let (shape, window) =
            (&table.inputs.shapes[piece.bucket][at], piece.window(table, &table.inputs, at));
        if shape.same_type(whole.shape()) && window.iter().map(|it| it.1).eq(shape.sizes()) {
            return Ok(whole);
        }
        Ok(Given::Host(Cow::Owned(window::extract(&whole.to_array()?, &window, shape.clone())?)))
    }

    /// Each bucket that a call with these inputs would run, and the first inputs that it would get.
    /// They are in the order of `like`, whose names they have.
    #[doc(hidden)]
    pub fn runs_for(
        self,
        like: &Signature,
        inputs: &[Array],
    ) -> Result<Vec<(Bucket<'a>, Vec<Array>)>> {
        let alike = |bucket: &Bucket<'_>| {
            bucket.signature().inputs().map(|it| &it.name).eq(like.inputs().map(|it| &it.name))
        };
        let buckets: Vec<usize> = self.buckets().filter(alike).map(|it| it.index).collect();
        let shapes: Vec<Shape> = inputs.iter().map(|it| it.shape().clone()).collect();
        if self.has_ranges() {
            return Ok(vec![(self.bucket_for(&shapes)?, inputs.to_vec())]);
        }
        if let Some(index) = self.table().exact(&buckets, &shapes).or(self.is_fixed().then_some(0))
        {
            return Ok(vec![(Bucket { entry: self, index }, inputs.to_vec())]);
        }
        let schedule = self.table().schedule(&buckets, &shapes);
        let schedule = schedule.ok_or_else(|| self.misfit(&buckets, &shapes, true))?;
        let mut runs: Vec<(Bucket<'a>, Vec<Array>)> = Vec::new();
        for piece in schedule.pieces() {
            if runs.iter().all(|(known, _)| known.index != piece.bucket) {
                let part =
                    |(at, it)| self.part(&piece, at, Given::Host(Cow::Borrowed(it)))?.to_array();
                let parts = inputs.iter().enumerate().map(part).collect::<Result<_>>()?;
                runs.push((Bucket { entry: self, index: piece.bucket }, parts));
            }
        }
        Ok(runs)
    }
}
