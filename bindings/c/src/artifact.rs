//! Opening an artifact, and describing its entries.

use std::{
    any::Any,
    ffi::{CStr, OsStr, c_char, c_void},
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
};

use zmlc_runtime::{Artifact, Role, Shape, shapes::AlignedBytes};

use crate::{
    arrays::zmlc_shape,
    error::{free, guarded, wrong, zmlc_error},
    pointers::{c_string, given, hand_over, items},
};

/// An input or an output.
#[repr(C)]
pub struct zmlc_parameter {
    /// Its name.
    pub name: *const c_char,
    /// Its type.
    pub shape: zmlc_shape,
    /// Whether a call consumes the buffer that is given for this input.
    pub donated: bool,
}

/// What one of an entry's programs takes and gives.
#[repr(C)]
pub struct zmlc_signature {
    /// Its inputs, without the weights.
    pub inputs: *const zmlc_parameter,
    /// How many there are.
    pub input_count: usize,
    /// Its outputs.
    pub outputs: *const zmlc_parameter,
    /// How many there are.
    pub output_count: usize,
}

/// Something to call.
#[repr(C)]
pub struct zmlc_entry {
    /// Its name.
    pub name: *const c_char,
    /// One for each combination of sizes that it was compiled for.
    pub signatures: *const zmlc_signature,
    /// How many there are: at least one.
    pub signature_count: usize,
}

/// A compiled model, as a file holds it.
pub struct zmlc_artifact {
    pub(crate) artifact: Artifact,
    entries: Vec<zmlc_entry>,
    _described: Kept,
}

/// Lists that others point into.
#[derive(Default)]
struct Kept(Vec<Box<dyn Any>>);

impl Kept {
    fn keep<T: 'static>(&mut self, items: Vec<T>) -> (*const T, usize) {
        let place = (items.as_ptr(), items.len());
        self.0.push(Box::new(items));
        place
    }

    fn name(&mut self, name: &str) -> *const c_char {
        self.keep(c_string(name).into_bytes_with_nul()).0.cast()
    }

    fn parameters<'a>(
        &mut self,
        all: impl Iterator<Item = (&'a String, &'a Shape, bool)>,
    ) -> (*const zmlc_parameter, usize) {
        let all = Vec::from_iter(all.map(|(name, shape, donated)| {
            let dims = Vec::from_iter(shape.sizes());
            let shape = zmlc_shape::new(shape.dtype(), &dims);
            self.keep(dims);
            zmlc_parameter { name: self.name(name), shape, donated }
        }));
        self.keep(all)
    }
}

impl From<Artifact> for zmlc_artifact {
    fn from(artifact: Artifact) -> zmlc_artifact {
        let mut kept = Kept::default();
        let entries = Vec::from_iter(artifact.entries().map(|entry| {
            let signatures = Vec::from_iter(entry.buckets().map(|it| it.signature()).map(|it| {
                let (inputs, input_count) = kept.parameters(
                    it.inputs().map(|it| (&it.name, &it.shape, it.role == Role::Donated)),
                );
                let (outputs, output_count) =
                    kept.parameters(it.outputs().iter().map(|it| (&it.name, &it.shape, false)));
                zmlc_signature { inputs, input_count, outputs, output_count }
            }));
            let (signatures, signature_count) = kept.keep(signatures);
            zmlc_entry { name: kept.name(entry.name()), signatures, signature_count }
        }));
        zmlc_artifact { artifact, entries, _described: kept }
    }
}

/// Maps a file. It may be replaced by a rename, but must not be rewritten in place while anything made from it lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zmlc_artifact_open(
    path: *const c_char,
    out: Option<&mut MaybeUninit<Box<zmlc_artifact>>>,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        // SAFETY: the header's rules.
        let path = given("path", (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }))?;
        hand_over(out, || Ok(Artifact::open(OsStr::from_bytes(path.to_bytes()))?.into()))
    })
}

/// Opens a copy of a file's bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zmlc_artifact_from_memory(
    data: *const c_void,
    size: usize,
    out: Option<&mut MaybeUninit<Box<zmlc_artifact>>>,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        // SAFETY: the header's rules.
        let bytes = unsafe { items("data", data.cast(), size) }?;
        hand_over(out, || {
            Ok(Artifact::from_bytes(AlignedBytes::copy_of(bytes).map_err(wrong)?)?.into())
        })
    })
}

/// Lists the entries. The list, and all that it points to, lives as long as the artifact.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_artifact_entries(
    artifact: Option<&zmlc_artifact>,
    entries: Option<&mut MaybeUninit<*const zmlc_entry>>,
    count: Option<&mut MaybeUninit<usize>>,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        let (all, entries, count) = (
            &given("artifact", artifact)?.entries,
            given("entries", entries)?,
            given("count", count)?,
        );
        entries.write(all.as_ptr());
        count.write(all.len());
        Ok(())
    })
}

/// Frees an artifact.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_artifact_free(artifact: Option<Box<zmlc_artifact>>) {
    free(artifact);
}
