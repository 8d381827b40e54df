//! An entry's named dimensions, and the checks that make their declarations safe to act on.

use std::{
    collections::{HashMap, HashSet},
    fmt,
};

use serde::{Deserialize, Serialize};
use zmlc_shape::Escaped;

use super::manifest::{EntryRecord, MAX_ITEMS};
use crate::{DType, Role, Shape, Signature, error::quoted};

/// What a call does with a size of a [`Dimension`] for which there is no bucket.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Declaration {
    /// Zeros at its end change no other position. Inputs are padded, and outputs are cut back.
    Pad,
    /// Its rows are independent. It is padded likewise, and split if it passes the largest bucket.
    Batch,
    /// Nothing is declared, so the size is refused.
    #[default]
    #[serde(other)]
    Exact,
}

impl fmt::Display for Declaration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pad => "pad",
            Self::Batch => "batch",
            Self::Exact => "exact",
        })
    }
}

/// A named size that axes of an [`Entry`](super::Entry) share, and that may differ among its buckets.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Dimension {
    /// Any text.
    pub name: String,
    /// What it allows.
    #[serde(default)]
    pub declared: Declaration,
    /// The name of each input that has it, and the axis. There is at least one.
    pub inputs: Vec<(String, usize)>,
    /// Likewise for outputs, of which there may be none.
    #[serde(default)]
    pub outputs: Vec<(String, usize)>,
    /// The sizes that have a bucket, ascending.
    #[serde(skip)]
    pub sizes: Vec<usize>,
}

impl Dimension {
    /// One with no declaration. Its sizes are filled in when its artifact is read.
    #[doc(hidden)]
    pub fn new(name: String, inputs: Vec<(String, usize)>, outputs: Vec<(String, usize)>) -> Self {
        Dimension { name, declared: Declaration::Exact, inputs, outputs, sizes: Vec::new() }
    }
}

/// An array's position among the inputs or the outputs, and one of its axes.
pub type Place = (usize, usize);

/// The inputs or the outputs of an entry.
#[derive(Debug)]
pub(super) struct Side {
    /// By bucket and array.
    pub shapes: Vec<Vec<Shape>>,
    /// The dimension that each place has.
    owners: HashMap<Place, usize>,
}

impl Side {
    pub fn owner(&self, place: Place) -> Option<usize> {
        self.owners.get(&place).copied()
    }

    /// Gives a place to a dimension, and returns its size in each bucket.
    fn claim(&mut self, place: Place, dimension: usize) -> Result<Vec<usize>, &'static str> {
        if self.owners.insert(place, dimension).is_some() {
            return Err("already has a dimension");
        }
        let size = |shapes: &Vec<Shape>| shapes[place.0].sizes().nth(place.1);
        self.shapes.iter().map(size).collect::<Option<_>>().ok_or("does not exist")
    }
}

/// A [`Dimension`] by positions.
#[derive(Debug)]
pub(super) struct Located {
    pub declared: Declaration,
    /// Not empty.
    pub inputs: Vec<Place>,
    /// By bucket.
    pub sizes: Vec<usize>,
}

/// The shapes of an entry's buckets, with its dimensions found in them and checked.
#[derive(Debug)]
pub struct ShapeTable {
    pub(super) inputs: Side,
    pub(super) outputs: Side,
    pub(super) dimensions: Vec<Located>,
}

/// Whether two buckets name their inputs and outputs alike, as those of an entry with dimensions must.
pub fn same_names(a: &Signature, b: &Signature) -> bool {
    a.inputs().map(|it| &it.name).eq(b.inputs().map(|it| &it.name))
        && a.outputs().iter().map(|it| &it.name).eq(b.outputs().iter().map(|it| &it.name))
}

impl ShapeTable {
    /// Fails with the reason why the entry's dimensions cannot be honoured.
    pub fn new(entry: &EntryRecord, dimensions: &[Dimension]) -> Result<ShapeTable, String> {
        let signatures = || entry.buckets.iter().map(|bucket| &bucket.signature);
        let side = |shapes: fn(&Signature) -> Vec<Shape>| Side {
            shapes: signatures().map(shapes).collect(),
            owners: HashMap::new(),
        };
        let mut table = ShapeTable {
            inputs: side(|it| it.inputs().map(|input| input.shape.clone()).collect()),
            outputs: side(|it| it.outputs().iter().map(|output| output.shape.clone()).collect()),
            dimensions: Vec::new(),
        };
        let Some(first) = signatures().next().filter(|_| !dimensions.is_empty()) else {
            return Ok(table);
        };
        if dimensions.len() > MAX_ITEMS {
            return Err(format!(
                "it has {} dimensions, and may have {MAX_ITEMS}",
                dimensions.len()
            ));
        }
        if !signatures().zip(signatures().skip(1)).all(|(a, b)| same_names(a, b)) {
            return Err("its buckets differ in the names of their inputs or outputs, so they can share no dimension".into());
        }
        let inputs = first.inputs().map(|it| it.name.as_str()).zip(0..).collect();
        let outputs = first.outputs().iter().map(|it| it.name.as_str()).zip(0..).collect();
        let donated: HashSet<&str> = (signatures().flat_map(Signature::inputs))
            .filter(|input| input.role == Role::Donated)
            .map(|input| input.name.as_str())
            .collect();
        let mut names = HashSet::new();
        for dimension in dimensions {
            let name = Escaped(&dimension.name);
            if !names.insert(&dimension.name) {
                return Err(format!("two dimensions are named `{name}`"));
            }
            table
                .locate(dimension, &inputs, &outputs)
                .map_err(|problem| format!("dimension `{name}` {problem}"))?;
            if dimension.declared == Declaration::Batch {
                check_batch(dimension, first, &donated)
                    .map_err(|problem| format!("`{name}` cannot be a batch: {problem}"))?;
            }
        }
        table.check_outputs(first, dimensions).map(|()| table)
    }

    fn locate(
        &mut self,
        dimension: &Dimension,
        inputs: &HashMap<&str, usize>,
        outputs: &HashMap<&str, usize>,
    ) -> Result<(), String> {
        if dimension.inputs.is_empty() {
            return Err("is on no input".into());
        }
        let index = self.dimensions.len();
        let mut located =
            Located { declared: dimension.declared, inputs: Vec::new(), sizes: Vec::new() };
        for (kind, side, places, positions) in [
            ("input", &mut self.inputs, &dimension.inputs, inputs),
            ("output", &mut self.outputs, &dimension.outputs, outputs),
        ] {
            for (name, axis) in places {
                let at = || format!("axis {axis} of {kind} `{}`", Escaped(name));
                let misplaced = |problem| format!("is on {}, which {problem}", at());
                let array = positions.get(name.as_str());
                let place = (*array.ok_or_else(|| misplaced("does not exist"))?, *axis);
                let sizes = side.claim(place, index).map_err(misplaced)?;
                if let Some((ours, theirs)) = located.sizes.iter().zip(&sizes).find(|(a, b)| a != b)
                {
                    return Err(format!("is {ours} where {} is {theirs}", at()));
                }
                located.sizes = sizes;
                located.inputs.extend((kind == "input").then_some(place));
            }
        }
        self.dimensions.push(located);
        Ok(())
    }

    /// The dimension of a place, if it is declared to take other sizes than those of the buckets.
    pub(super) fn flexible(&self, side: &Side, place: Place) -> Option<usize> {
        side.owner(place).filter(|&at| self.dimensions[at].declared != Declaration::Exact)
    }

    /// A bucket's types, without the sizes of flexible dimensions.
    fn rigid(&self, side: &Side, bucket: usize) -> Vec<(DType, Vec<Option<usize>>)> {
        let of = |(array, shape): (usize, &Shape)| {
            let size = |(axis, size)| self.flexible(side, (array, axis)).is_none().then_some(size);
            (shape.dtype(), shape.sizes().enumerate().map(size).collect())
        };
        side.shapes[bucket].iter().enumerate().map(of).collect()
    }

    /// Buckets that can serve the same call must give it results of the same shapes.
    fn check_outputs(&self, signature: &Signature, dimensions: &[Dimension]) -> Result<(), String> {
        let (mut firsts, mut clashes) = (HashMap::new(), Vec::new());
        for bucket in 0..self.inputs.shapes.len() {
            let ours = self.rigid(&self.outputs, bucket);
            let (first, theirs) =
                firsts.entry(self.rigid(&self.inputs, bucket)).or_insert((bucket, ours.clone()));
            let output = ours.iter().zip(&*theirs).position(|(a, b)| a != b);
            clashes.extend(output.map(|output| (*first, bucket, output)));
        }
        let differing = |a: usize, b: usize| {
            let dimensions = dimensions.iter().zip(&self.dimensions);
            dimensions.filter(move |(_, it)| it.sizes[a] != it.sizes[b]).map(|(it, _)| &*it.name)
        };
        // The two buckets that differ least show the cause best.
        let clash = clashes.into_iter().min_by_key(|&(a, b, _)| differing(a, b).count());
        clash.map_or(Ok(()), |(a, b, output)| {
            Err(format!(
                "output `{}` cannot be cut back: its size depends on {} without being equal to it, as {} and {} show",
                Escaped(&signature.outputs()[output].name),
                quoted(differing(a, b)),
                self.outputs.shapes[a][output],
                self.outputs.shapes[b][output],
            ))
        })
    }
}

/// The pieces of a split call are rows of the inputs, and become rows of every output.
fn check_batch(
    dimension: &Dimension,
    signature: &Signature,
    donated: &HashSet<&str>,
) -> Result<(), String> {
    let (mut inputs, mut outputs) = (HashSet::new(), HashSet::new());
    for (kind, seen, places) in
        [("input", &mut inputs, &dimension.inputs), ("output", &mut outputs, &dimension.outputs)]
    {
        if let Some((name, _)) = places.iter().find(|(name, _)| !seen.insert(name.as_str())) {
            return Err(format!(
                "{kind} `{}` has it twice, so its rows are not independent",
                Escaped(name)
            ));
        }
    }
    if let Some(output) = signature.outputs().iter().find(|it| !outputs.contains(&*it.name)) {
        return Err(format!(
            "output `{}`, {}, does not have it, so the pieces of a split call could not be joined",
            Escaped(&output.name),
            output.shape
        ));
    }
    donated.difference(&inputs).min().map_or(Ok(()), |name| {
        Err(format!(
            "input `{}` is donated and does not have it, so only one piece of a split call could take it",
            Escaped(name)
        ))
    })
}
