//! Finding an entry's dimensions in the signatures of its buckets, and declaring what they allow.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use zmlc_runtime::{
    Dim, Shape, Signature,
    artifact::{Declaration, Dimension},
    internal::{Manifest, ShapeTable, same_names},
    shapes::Escaped,
};

use crate::{Error, Result};

/// Records the dimensions of each entry. Those that it already has are kept, and completed.
pub(super) fn resolve(
    manifest: &mut Manifest,
    declared: &BTreeMap<String, Declaration>,
) -> Result<()> {
    let (mut unknown, mut known) = (BTreeSet::from_iter(declared.keys()), BTreeSet::new());
    for entry in &manifest.entries {
        let mut dimensions = manifest.dimensions.remove(&entry.name).unwrap_or_default();
        let invalid =
            |problem| Error::Invalid(format!("entry `{}`: {problem}", Escaped(&entry.name)));
        let signatures: Vec<&Signature> = entry.buckets.iter().map(|it| &it.signature).collect();
        if signatures.iter().any(|it| {
            it.varying().is_some_and(|it| {
                !it.ranges.is_empty() || it.limit.is_some() || !it.outputs.is_empty()
            })
        }) {
            // Its buckets' sizes are bounds.
            continue;
        } else if signatures.iter().all(|it| same_names(it, signatures[0])) {
            let mut finder = Finder::new(&signatures, &dimensions).map_err(invalid)?;
            finder.find_varying(declared);
            for (name, &declaration) in declared {
                if finder.declare(name, declaration).map_err(invalid)? {
                    unknown.remove(name);
                }
            }
            known.extend(finder.names());
            dimensions = finder.finish().map_err(invalid)?;
        } else if !declared.is_empty() {
            let name = Escaped(&entry.name);
            tracing::warn!(
                "the buckets of `{name}` name their arrays differently, so it has no dimensions"
            );
        }
        ShapeTable::new(entry, &dimensions).map_err(invalid)?;
        manifest
            .dimensions
            .extend((!dimensions.is_empty()).then(|| (entry.name.clone(), dimensions)));
    }
    unknown.first().map_or(Ok(()), |name| {
        let names: Vec<String> = known.iter().map(|name| format!("`{}`", Escaped(name))).collect();
        let among = match names.is_empty() {
            true => "there are none".to_owned(),
            false => format!("there are: {}", names.join(", ")),
        };
        Err(Error::Invalid(format!(
            "there is no dimension `{}`\n  {among}\n  help: an axis without a name is INPUT:AXIS, counting from 0",
            Escaped(name)
        )))
    })
}

/// One axis of an input or output, through all buckets.
struct Axis<'a> {
    array: &'a str,
    index: usize,
    /// The name that every bucket gives it.
    name: Option<&'a str>,
    /// By bucket.
    sizes: Vec<usize>,
    /// Its dimension.
    owner: Option<usize>,
}

impl Axis<'_> {
    fn describe(&self, kind: &str) -> String {
        format!("axis {} of {kind} `{}`", self.index, Escaped(self.array))
    }
}

fn varies(sizes: &[usize]) -> bool {
    sizes.iter().any(|&size| size != sizes[0])
}

/// Those that every bucket has. `buckets` gives the name and shape of each array.
fn axes<'a>(buckets: &[Vec<(&'a str, &'a Shape)>]) -> Vec<Axis<'a>> {
    let mut axes = Vec::new();
    for (at, &(array, shape)) in buckets[0].iter().enumerate() {
        for (index, first) in shape.dims().iter().enumerate() {
            let dims = buckets.iter().map(|arrays| arrays[at].1.dims().get(index));
            let Some(dims) = dims.collect::<Option<Vec<&Dim>>>() else { break };
            let name = first.name().filter(|_| dims.iter().all(|it| it.name() == first.name()));
            let sizes = dims.into_iter().map(Dim::size).collect();
            axes.push(Axis { array, index, name, sizes, owner: None });
        }
    }
    axes
}

/// How a dimension came to be known.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    /// With its places.
    Given,
    /// As the name of axes.
    Named,
    /// As `INPUT:AXIS`.
    Position,
}

struct Found {
    name: String,
    origin: Origin,
    declared: Declaration,
    /// By bucket.
    sizes: Vec<usize>,
    /// The outputs' axes that are said to have it.
    claimed: Vec<usize>,
}

struct Finder<'a> {
    inputs: Vec<Axis<'a>>,
    outputs: Vec<Axis<'a>>,
    found: Vec<Found>,
}

impl<'a> Finder<'a> {
    fn new(signatures: &[&'a Signature], given: &[Dimension]) -> Result<Finder<'a>, String> {
        let side = |arrays: fn(&'a Signature) -> Vec<(&'a str, &'a Shape)>| {
            axes(&signatures.iter().copied().map(arrays).collect::<Vec<_>>())
        };
        let mut finder = Finder {
            inputs: side(|it| it.inputs().map(|it| (&*it.name, &it.shape)).collect()),
            outputs: side(|it| it.outputs().iter().map(|it| (&*it.name, &it.shape)).collect()),
            found: Vec::new(),
        };
        let [inputs, outputs] = [&finder.inputs, &finder.outputs].map(|axes| {
            HashMap::<_, usize>::from_iter(axes.iter().map(|it| (it.array, it.index)).zip(0..))
        });
        for dimension in given {
            let problem =
                |problem: String| format!("dimension `{}` {problem}", Escaped(&dimension.name));
            let find =
                |kind: &str, axes: &HashMap<(&str, usize), usize>, places: &[(String, usize)]| {
                    let find = |(array, axis): &(String, usize)| {
                        axes.get(&(array, *axis)).copied().ok_or_else(|| {
                            let array = Escaped(array);
                            problem(format!(
                                "is on axis {axis} of {kind} `{array}`, which does not exist"
                            ))
                        })
                    };
                    places.iter().map(find).collect::<Result<Vec<usize>, String>>()
                };
            let places = find("input", &inputs, &dimension.inputs)?;
            let claimed = find("output", &outputs, &dimension.outputs)?;
            let at =
                finder.add(&dimension.name, Origin::Given, &places, claimed).map_err(problem)?;
            finder.found[at].declared = dimension.declared;
        }
        Ok(finder)
    }

    /// Adds a dimension on these axes of the inputs, and gives its index.
    fn add(
        &mut self,
        name: &str,
        origin: Origin,
        places: &[usize],
        claimed: Vec<usize>,
    ) -> Result<usize, String> {
        let first = &self.inputs[*places.first().ok_or("is on no input")?];
        for axis in places.iter().map(|&at| &self.inputs[at]) {
            if axis.owner.is_some() {
                return Err(format!(
                    "is on {}, which already has a dimension",
                    axis.describe("input")
                ));
            } else if axis.sizes != first.sizes {
                let [a, b] = [first, axis].map(|it| it.describe("input"));
                return Err(format!("has one size on {a} and another on {b}"));
            }
        }
        let (sizes, index) = (first.sizes.clone(), self.found.len());
        places.iter().for_each(|&at| self.inputs[at].owner = Some(index));
        let declared = Declaration::Exact;
        self.found.push(Found { name: name.to_owned(), origin, declared, sizes, claimed });
        Ok(index)
    }

    fn add_named(&mut self, name: &str) -> Result<usize, String> {
        let named = |axes: &[Axis<'_>]| -> Vec<usize> {
            (0..axes.len()).filter(|&at| axes[at].name == Some(name)).collect()
        };
        self.add(name, Origin::Named, &named(&self.inputs), named(&self.outputs))
    }

    /// The unnamed axes whose sizes move with that of the one at `at` follow it.
    fn add_position(&mut self, at: usize) -> Result<usize, String> {
        let leader = &self.inputs[at];
        let follows = |it: &Axis<'_>| {
            it.owner.is_none() && it.name.is_none() && varies(&it.sizes) && it.sizes == leader.sizes
        };
        let places: Vec<usize> =
            (0..self.inputs.len()).filter(|&it| it == at || follows(&self.inputs[it])).collect();
        let name = format!("{}:{}", leader.array, leader.index);
        self.add(&name, Origin::Position, &places, Vec::new())
    }

    /// The input's axis that `INPUT:AXIS` stands for.
    fn position(&self, name: &str) -> Option<usize> {
        let (array, index) = name.rsplit_once(':')?;
        let index: usize = index.parse().ok()?;
        self.inputs.iter().position(|it| it.array == array && it.index == index)
    }

    /// Gives a dimension to each axis of the inputs in which the buckets differ. One that is known
    /// by its position takes its name from `declared`, if that has one for it.
    fn find_varying(&mut self, declared: &BTreeMap<String, Declaration>) {
        let is_open = |axis: &Axis<'_>| axis.owner.is_none() && varies(&axis.sizes);
        let mut taken: HashSet<String> = self.found.iter().map(|it| it.name.clone()).collect();
        for at in 0..self.inputs.len() {
            let name = self.inputs[at].name.filter(|_| is_open(&self.inputs[at]));
            if let Some(name) = name.filter(|&name| taken.insert(name.to_owned())) {
                // A name that stands for several sizes is no dimension, which matters only if it is declared.
                let _ = self.add_named(name);
            }
        }
        let asked: Vec<usize> = declared.keys().filter_map(|name| self.position(name)).collect();
        for at in asked.into_iter().chain(0..self.inputs.len()) {
            let axis = &self.inputs[at];
            if !is_open(axis) {
                continue;
            }
            let mut equal = (0..self.found.len()).filter(|&it| self.found[it].sizes == axis.sizes);
            match (axis.name, equal.next(), equal.next()) {
                (None, Some(only), None) => self.inputs[at].owner = Some(only),
                _ => _ = self.add_position(at),
            }
        }
    }

    /// False if the entry has no such dimension.
    fn declare(&mut self, name: &str, declaration: Declaration) -> Result<bool, String> {
        let at = if let Some(at) = self.found.iter().position(|it| it.name == name) {
            Ok(at)
        } else if self.inputs.iter().any(|it| it.name == Some(name)) {
            self.add_named(name)
        } else if let Some(at) = self.position(name) {
            self.inputs[at].owner.map_or_else(|| self.add_position(at), Ok)
        } else {
            return Ok(false);
        };
        let at = at.map_err(|problem| format!("dimension `{}` {problem}", Escaped(name)))?;
        // A batch is padded too.
        if self.found[at].declared != Declaration::Batch {
            self.found[at].declared = declaration;
        }
        Ok(true)
    }

    /// All that could be declared by name.
    fn names(&self) -> impl Iterator<Item = String> {
        let axes = self.inputs.iter().filter_map(|it| it.name.map(String::from));
        self.found.iter().map(|it| it.name.clone()).chain(axes)
    }

    /// Finds the dimensions in the outputs.
    fn finish(mut self) -> Result<Vec<Dimension>, String> {
        for (index, found) in self.found.iter().enumerate() {
            for &at in &found.claimed {
                let axis = &mut self.outputs[at];
                if axis.sizes == found.sizes {
                    axis.owner.get_or_insert(index);
                } else if found.declared != Declaration::Exact
                    && axis.sizes.iter().any(|&it| it != 1)
                    && !varies(&found.sizes)
                {
                    // With several sizes, comparing the buckets shows whether it depends on the dimension.
                    return Err(format!(
                        "output `{}` cannot be cut back: its axis {} is {} where `{}` is {}",
                        Escaped(axis.array),
                        axis.index,
                        axis.sizes[0],
                        Escaped(&found.name),
                        found.sizes[0]
                    ));
                }
            }
        }
        self.follow()?;
        (0..self.found.len()).try_for_each(|index| self.settle_lone_size(index))?;

        let mut dimensions = Vec::new();
        for Found { name, declared, .. } in self.found {
            let mut dimension = Dimension::new(name, Vec::new(), Vec::new());
            dimension.declared = declared;
            dimensions.push(dimension);
        }
        let places = |axes: Vec<Axis<'a>>| {
            axes.into_iter().filter_map(|it| Some((it.owner?, (it.array.to_owned(), it.index))))
        };
        places(self.inputs).for_each(|(owner, place)| dimensions[owner].inputs.push(place));
        places(self.outputs).for_each(|(owner, place)| dimensions[owner].outputs.push(place));
        Ok(dimensions)
    }

    /// An output's axis has the dimension whose size it has in every bucket.
    fn follow(&mut self) -> Result<(), String> {
        for axis in self.outputs.iter_mut().filter(|it| it.owner.is_none() && varies(&it.sizes)) {
            let equal: Vec<(usize, &Found)> =
                self.found.iter().enumerate().filter(|(_, it)| it.sizes == axis.sizes).collect();
            match equal[..] {
                [(only, _)] => axis.owner = Some(only),
                [(_, a), (_, b), ..]
                    if equal.iter().any(|it| it.1.declared != Declaration::Exact) =>
                {
                    return Err(format!(
                        "{} may be `{}` or `{}`\n  help: add a bucket in which they differ",
                        axis.describe("output"),
                        Escaped(&a.name),
                        Escaped(&b.name)
                    ));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// A dimension that has one size cannot be followed, so an unnamed axis of that size may or may
    /// not have it. Only a batch settles that: every output has it exactly once.
    fn settle_lone_size(&mut self, index: usize) -> Result<(), String> {
        let found = &self.found[index];
        if found.declared == Declaration::Exact || varies(&found.sizes) {
            return Ok(());
        }
        let is_open =
            |it: &Axis<'_>| it.owner.is_none() && it.name.is_none() && it.sizes == found.sizes;
        let unsure = |axis: &Axis<'_>, kind: &str| {
            Err(format!(
                "`{}` is {} in every bucket, so it is not known whether {} has it\n  help: add a bucket in which it has another size",
                Escaped(&found.name),
                found.sizes[0],
                axis.describe(kind)
            ))
        };
        let is_batch = found.declared == Declaration::Batch;
        for axes in self.inputs.chunk_by(|a, b| a.array == b.array) {
            let settled = is_batch && axes.iter().any(|it| it.owner == Some(index));
            match axes.iter().find(|it| is_open(it)) {
                Some(axis) if found.origin == Origin::Position && !settled => {
                    return unsure(axis, "input");
                }
                _ => {}
            }
        }
        for axes in self.outputs.chunk_by_mut(|a, b| a.array == b.array) {
            let has_it = axes.iter().any(|it| it.owner == Some(index));
            let mut open = axes.iter_mut().filter(|it| is_open(it));
            match (open.next(), open.next()) {
                (None, _) => {}
                _ if has_it && (is_batch || found.origin == Origin::Given) => {}
                (Some(only), None) if is_batch => only.owner = Some(index),
                (Some(axis), _) => return unsure(axis, "output"),
            }
        }
        Ok(())
    }
}
