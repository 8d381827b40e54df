//! The shapes of a model's inputs, and the dimensions that are open in them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use zmlc_runtime::Size;

use zmlc_runtime::{DType, Shape, Weights, artifact::Dims, shapes::Escaped};

use crate::{
    dtype::dtype,
    fault::{Result, ensure, fault, refuse},
    proto::{Dimension, Graph, ValueInfo},
};

pub(crate) struct Input<'m> {
    pub name: &'m str,
    dtype: DType,
    axes: Vec<Axis>,
}

#[derive(Clone, PartialEq)]
enum Axis {
    Fixed(usize),
    /// With its name, which is `INPUT:AXIS` if it has none.
    Open(String),
}

impl<'m> Input<'m> {
    /// One that declares no shape has as many axes as `dims` gives it.
    fn of(info: &'m ValueInfo, dims: &Dims) -> Result<Input<'m>> {
        let name = &*info.name;
        let tensor = info
            .kind
            .tensor
            .as_ref()
            .ok_or_else(|| fault!("only tensors are supported, and it is none"))?;
        let unnamed = |axis: usize| format!("{name}:{axis}");
        let axes: Vec<Axis> = match &tensor.shape {
            Some(shape) => {
                let size = |(axis, dim): (usize, &Dimension)| match (dim.size, &*dim.name) {
                    (Some(size @ 0..), _) => Axis::Fixed(size as usize),
                    (_, "" | "?") => Axis::Open(unnamed(axis)),
                    (_, name) => Axis::Open(name.into()),
                };
                shape.dims.iter().enumerate().map(size).collect()
            }
            None => {
                (0..).map(unnamed).take_while(|name| dims.contains(name)).map(Axis::Open).collect()
            }
        };
        ensure!(
            tensor.shape.is_some() || !axes.is_empty(),
            "it has no shape: add {} for each axis",
            flag(&unnamed(0))
        );
        ensure!(axes.len() <= Shape::MAX_RANK, "it has more than {} axes", Shape::MAX_RANK);
        Ok(Input { name, dtype: dtype(tensor.data_type)?, axes })
    }

    /// Each open dimension's name and axis.
    pub fn open(&self) -> impl Iterator<Item = (&str, usize)> {
        self.axes.iter().enumerate().filter_map(|(axis, size)| match size {
            Axis::Open(name) => Some((&**name, axis)),
            Axis::Fixed(_) => None,
        })
    }

    /// `sizes` has every open dimension.
    pub fn shape(&self, sizes: &BTreeMap<&str, Size>) -> Shape {
        let size = |size: &Axis| match size {
            Axis::Fixed(size) => (*size).into(),
            Axis::Open(name) => sizes[&**name],
        };
        Shape::new(self.dtype, self.axes.iter().map(size))
    }
}

/// The flag that gives a dimension its sizes, as a shell takes it.
fn flag(name: &str) -> String {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:/".contains(c));
    let name = Escaped(name).to_string();
    if is_plain {
        format!("--dim {name}=LOW..HIGH")
    } else {
        format!("--dim '{}=LOW..HIGH'", name.replace('\'', r"'\''"))
    }
}

fn check_fixed(info: &ValueInfo, given: &Shape) -> Result<()> {
    let Some(tensor) = &info.kind.tensor else {
        refuse!("only tensors can be fixed, and it is none")
    };
    let dtype = dtype(tensor.data_type)?;
    ensure!(dtype == given.dtype(), "it is {dtype}, but the array that fixes it is {given}");
    let fits = tensor.shape.as_ref().is_none_or(|shape| {
        let agrees = |(dim, size): (&Dimension, usize)| {
            dim.size.is_none_or(|own| own < 0 || own as usize == size)
        };
        shape.dims.len() == given.rank() && shape.dims.iter().zip(given.sizes()).all(agrees)
    });
    ensure!(fits, "its shape does not allow {given}, which fixes it");
    Ok(())
}

/// The inputs that a call passes, and a line for each thing that is wrong with them.
pub(crate) fn read<'m>(
    graph: &'m Graph,
    dims: &Dims,
    fixed: Option<&Weights>,
) -> (Vec<Input<'m>>, Vec<String>) {
    // An initializer is an input's default, which old exporters give to every weight.
    let stored = graph.initializers.iter().map(|tensor| &*tensor.name);
    let stored: HashSet<&str> =
        stored.chain(graph.sparse_initializers.iter().map(|it| &*it.values.name)).collect();
    let (mut inputs, mut problems, mut names) = (Vec::new(), Vec::new(), HashSet::new());
    for info in &graph.inputs {
        let outcome = match fixed
            .filter(|it| it.contains(&info.name))
            .and_then(|it| it.shape(&info.name).ok())
        {
            _ if !names.insert(&*info.name) => Err(fault!("two inputs have this name")),
            Some(given) => check_fixed(info, given),
            None if stored.contains(&*info.name) => Ok(()),
            None => Input::of(info, dims).map(|input| inputs.push(input)),
        };
        problems.extend(
            outcome
                .err()
                .map(|fault| format!("input `{}`: {}", Escaped(&info.name), fault.message)),
        );
    }
    for (name, _) in
        fixed.iter().flat_map(|arrays| arrays.iter()).filter(|(name, _)| !names.contains(name))
    {
        problems.push(format!("cannot fix `{}`: there is no such input", Escaped(name)));
    }

    let mut open = BTreeSet::new();
    for input in &inputs {
        for (name, _) in input.open().filter(|&(name, _)| open.insert(name) && !dims.contains(name))
        {
            let (dimension, input) = (Escaped(name), Escaped(input.name));
            problems.push(format!(
                "dimension `{dimension}` of input `{input}` needs a range or a size: add {}",
                flag(name)
            ));
        }
    }
    let names = dims.iter().map(|it| it.0).chain(dims.ranges().map(|it| it.0));
    for name in names.filter(|name| !open.contains(name)) {
        let known = Vec::from_iter(open.iter().map(|name| format!("`{}`", Escaped(name))));
        let among = if known.is_empty() {
            "there are none".into()
        } else {
            format!("there are {}", known.join(", "))
        };
        problems.push(format!("no input has an open dimension `{}`: {among}", Escaped(name)));
    }
    (inputs, problems)
}
