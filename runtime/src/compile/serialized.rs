//! One executable as bytes, with what is needed to load it safely.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    Bytes, Error, Executable, Platform, Result, Signature,
    data::container::{Container, Kind, SectionId, Writer},
    derive,
    pjrt::RawExecutable,
    platform::machine::{Machine, check_kernels},
};

/// Version 2 brought `kernels` and `plan`, and version 3 the signature's checks, which a reader must not ignore.
const EXECUTABLE: Kind = Kind { magic: *b"\x89ZMLX\r\n\x1a", name: "executable", version: 3 };

#[derive(Serialize, Deserialize)]
struct Manifest {
    signature: Signature,
    needs: Machine,
    executable: SectionId,
    #[serde(default)]
    kernels: u32,
    plan: Option<SectionId>,
}

impl Executable {
    /// The native code and its signature, without weights, for [`Platform::deserialize`].
    ///
    /// It loads only with the same plugin on the same kind of machine. To ship a program, write an artifact.
    pub fn serialize(&self) -> Result<Vec<u8>> {
        let (raw, mut writer) = (&self.program.raw, Writer::default());
        let manifest = Manifest {
            signature: self.signature().clone(),
            needs: Machine { devices: self.devices().len(), ..Machine::of(&raw.client)? },
            executable: writer.add("executable".into(), raw.serialize()?.into()),
            kernels: self.program.kernels,
            plan: self
                .program
                .plan
                .as_ref()
                .map(|plan| writer.add("plan".into(), plan.encode().into())),
        };
        Ok(writer.to_bytes(&EXECUTABLE, &manifest)?.into())
    }
}

impl Platform {
    /// Loads what [`Executable::serialize`] wrote, after checking its checksums, plugin and machine.
    pub fn deserialize(&self, bytes: impl Into<Bytes>) -> Result<Executable> {
        let origin = "the serialized executable";
        let (container, manifest) =
            Container::parse::<Manifest>(&EXECUTABLE, bytes.into(), origin.into())?;
        let fit =
            manifest.needs.check(&self.machine()?).and_then(|()| check_kernels(manifest.kernels));
        fit.map_err(|mismatch| Error::Incompatible {
            origin: origin.into(),
            mismatch: Box::new(mismatch),
            help: "compile the program again here",
        })?;
        crate::custom::check_supported(&self.client, &manifest.signature)?;
        let plan =
            manifest.plan.map(|section| derive::read(&container, section, &manifest.signature));
        let plan = plan.transpose()?.map(Arc::new);
        Executable::new(
            RawExecutable::deserialize(
                &self.client,
                container.section(manifest.executable)?,
                manifest.signature.device_count(),
                None,
            )?,
            manifest.signature,
            manifest.kernels,
            plan,
        )
    }
}
