//! Programs that run on several devices: the mesh, and which part of an array each device holds.

mod call;
mod transfer;

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};
use zmlc_shape::Escaped;

pub(crate) use self::{call::Spread, transfer::Reservations};
use crate::{Error, Result, Shape, Signature, platform::memory};

/// Devices in a grid with named axes. A platform's first devices fill it, the last axis fastest.
///
/// ```
/// let mesh = zmlc_runtime::Mesh::new([("data", 2), ("model", 4)])?;
/// assert_eq!((mesh.device_count(), mesh.to_string()), (8, "[data=2, model=4]".into()));
/// # Ok::<(), zmlc_runtime::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<(String, usize)>", into = "Vec<(String, usize)>")]
pub struct Mesh(Arc<[(String, usize)]>);

impl Mesh {
    /// From each axis's name and size. The names must differ, and there may be up to 1,024 devices.
    pub fn new(axes: impl IntoIterator<Item = (impl Into<String>, usize)>) -> Result<Mesh> {
        let mesh = Mesh(axes.into_iter().map(|(name, size)| (name.into(), size)).collect());
        let repeated =
            mesh.axes().enumerate().any(|(at, (name, _))| mesh.position(name) != Some(at));
        let expected = if repeated {
            "a mesh whose axes have different names"
        } else if mesh.0.is_empty() || !(1..=1024).contains(&mesh.device_count()) {
            "a mesh of at least one axis, and of 1 to 1024 devices"
        } else {
            return Ok(mesh);
        };
        Err(Error::Setting { name: "the mesh", value: mesh.to_string(), expected: expected.into() })
    }

    /// Each axis's name and size.
    pub fn axes(&self) -> impl ExactSizeIterator<Item = (&str, usize)> + Clone {
        self.0.iter().map(|(name, size)| (name.as_str(), *size))
    }

    /// The number of devices in it.
    pub fn device_count(&self) -> usize {
        self.axes().map(|(_, size)| size).fold(1, usize::saturating_mul)
    }

    /// The index of the axis with this name.
    pub fn position(&self, axis: &str) -> Option<usize> {
        self.axes().position(|(name, _)| name == axis)
    }
}

impl TryFrom<Vec<(String, usize)>> for Mesh {
    type Error = Error;

    fn try_from(axes: Vec<(String, usize)>) -> Result<Mesh> {
        Mesh::new(axes)
    }
}

impl From<Mesh> for Vec<(String, usize)> {
    fn from(mesh: Mesh) -> Self {
        mesh.0.to_vec()
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axes = self.axes().map(|(name, size)| format!("{}={size}", Escaped(name)));
        write!(f, "[{}]", axes.collect::<Vec<_>>().join(", "))
    }
}

/// Which part of an array each of a platform's first devices holds. Equal ones hold equal parts.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    pub devices: usize,
    /// For each axis of the array: its number of parts, and how many devices in a row hold the same one.
    cuts: Vec<(usize, usize)>,
}

impl Placement {
    /// `split` is empty, or has for each axis of `shape` the mesh axis that it is split over.
    pub fn new(mesh: &Mesh, shape: &Shape, split: &[Option<String>]) -> Result<Placement, String> {
        if !split.is_empty() && split.len() != shape.rank() {
            return Err(format!("is {shape}, but its split has {} axes", split.len()));
        }
        let mut cuts = vec![(1, 1); shape.rank()];
        for (axis, name) in
            split.iter().enumerate().filter_map(|(axis, name)| Some((axis, name.as_ref()?)))
        {
            let shown = Escaped(name);
            let at = mesh
                .position(name)
                .ok_or_else(|| format!("is split over `{shown}`, which the mesh {mesh} lacks"))?;
            let (parts, size) = (mesh.0[at].1, shape.dims()[axis].size());
            if split[..axis].iter().flatten().any(|earlier| earlier == name) {
                return Err(format!("is {shape}, with two axes split over `{shown}`"));
            } else if !size.is_multiple_of(parts) {
                return Err(format!(
                    "is {shape}, and {size} does not divide into the {parts} parts of `{shown}`"
                ));
            } else if parts > 1 {
                cuts[axis] = (parts, mesh.0[at + 1..].iter().map(|(_, size)| size).product());
            }
        }
        Ok(Placement { devices: mesh.device_count(), cuts })
    }

    /// The bytes that each device holds of one of a signature's arrays.
    pub fn device_bytes(
        signature: &Signature,
        shape: &Shape,
        split: &[Option<String>],
    ) -> Result<u64> {
        let placement = signature.mesh().map(|mesh| Placement::new(mesh, shape, split));
        let part = placement.transpose().map_err(Error::Signature)?.map(|it| it.part(shape));
        Ok(memory::device_bytes(part.as_ref().unwrap_or(shape)))
    }

    /// The shape of what each device holds.
    pub fn part(&self, whole: &Shape) -> Shape {
        let dims = whole.dims().iter().zip(&self.cuts);
        Shape::new(whole.dtype(), dims.map(|(dim, (parts, _))| dim.with_size(dim.size() / parts)))
    }

    /// For each axis, which of its parts a device holds.
    fn corner(&self, device: usize) -> Vec<usize> {
        self.cuts.iter().map(|(parts, run)| device / run % parts).collect()
    }

    /// The first device that holds the same part as this one.
    fn original(&self, device: usize) -> usize {
        self.corner(device).iter().zip(&self.cuts).map(|(part, (_, run))| part * run).sum()
    }

    /// Says where an array is, for a message.
    pub fn describe(placement: Option<&Placement>, whole: &Shape) -> Option<String> {
        let placement = placement?;
        let order: Vec<usize> =
            (0..placement.devices).map(|device| placement.original(device)).collect();
        Some(format!(
            "{} devices, in parts of {} as {order:?}",
            placement.devices,
            placement.part(whole)
        ))
    }
}
