//! Compiling for an accelerator that is not here, through a PJRT topology.

use super::{compiled::Compiled, hlo, source::Source};
use crate::{
    Error, MemoryNeeds, PlatformKind, Result, Role, Signature, Target,
    call::sharded::Placement,
    custom,
    pjrt::Topology,
    platform::{machine::Machine, target::cards},
    plugins::{self, Plugin},
};

/// Refuses what can be refused without the plugin.
pub fn check_for(target: &Target, signature: &Signature) -> Result<()> {
    let (Some(platform), devices) = (target.platform(), signature.device_count()) else {
        return Ok(());
    };
    if let Some(chips) = target.chips().filter(|&chips| chips < devices) {
        return Err(Error::Unsupported(format!(
            "the program is sharded over {devices} devices, but {target} has {chips}"
        )));
    }
    let bodiless = |op: &&custom::RequiredOp| {
        !op.platforms.is_empty() && !op.platforms.iter().any(|name| name == platform.name())
    };
    if let Some(op) = signature.custom_ops().iter().filter(|it| !it.is_optional).find(bodiless) {
        return Err(Error::UnboundOp {
            name: op.name.clone(),
            problem: format!("has no body for {platform}"),
        });
    }
    // XLA may take minutes, or all of this machine's memory, to find out the same.
    let bytes = |shape, split| Placement::device_bytes(signature, shape, split);
    let parameters = signature.parameters().iter();
    let sum = |sizes: Vec<u64>| sizes.into_iter().fold(0, u64::saturating_add);
    let donated = parameters.clone().filter(|parameter| parameter.role == Role::Donated);
    let least = MemoryNeeds {
        arguments: sum(parameters.map(|it| bytes(&it.shape, &it.split)).collect::<Result<_>>()?),
        results: sum(signature
            .outputs()
            .iter()
            .map(|it| bytes(&it.shape, &it.split))
            .collect::<Result<_>>()?),
        aliased: sum(donated.map(|it| bytes(&it.shape, &it.split)).collect::<Result<_>>()?),
        temporaries: 0,
    };
    check_fit(target, least)
}

fn check_fit(target: &Target, needs: MemoryNeeds) -> Result<()> {
    match target.device_memory().filter(|&memory| memory < needs.total()) {
        Some(memory) => Err(Error::DoesNotFit { target: target.to_string(), needs, memory }),
        None => Ok(()),
    }
}

/// Compiles for an accelerator's target with its plugin, which must be installed.
pub fn cross_compile(target: &Target, source: &Source) -> Result<Compiled> {
    let Some((accelerator, arrangement)) = target.accelerator() else {
        return Err(Error::Unsupported(format!("`{target}` is not an accelerator")));
    };
    let (kind, devices) = (accelerator.platform, source.signature.device_count());
    check_for(target, &source.signature)?;
    let plugin = Plugin::load_for_compiling(kind, &plugins::locate(kind)?)?;
    custom::register_for_compiling(plugin, kind, &source.signature)?;
    let topology = if kind == PlatformKind::Tpu {
        // A running v4 or v5p joins each chip's two cores into one device, but their topologies do not by default.
        let joined =
            ["v4", "v5p"].contains(&accelerator.name).then_some(("chip_config_name", "megacore"));
        Topology::new(plugin, &format!("{}:{arrangement}", accelerator.name), joined.as_slice())?
    } else {
        let (config, count) = (cards::describe(plugin, accelerator)?, format!("1x1x{devices}"));
        Topology::new(plugin, "", &[("target_config", &config), ("topology", &count)])?
    };
    let described = topology.devices()?;
    if described.len() != target.chips().unwrap_or(devices) {
        return Err(Error::Unsupported(format!(
            "the plugin describes {target} as {} devices",
            described.len()
        )));
    }
    let ids: Vec<i64> = described.iter().take(devices).map(|device| device.id).collect();
    let is_gpu = kind != PlatformKind::Tpu;
    let options = if is_gpu { source.options.without_a_gpu() } else { source.options.clone() };
    let program = topology.compile(&source.code, &options.encode(plugin, kind, None, &ids))?;
    let memory = program.memory_needs()?;
    check_fit(target, memory)?;
    let needs = match kind {
        // Its topologies do not say their architecture.
        PlatformKind::Rocm => target.machine(plugin.id()?, devices),
        // Read as a running machine is, so that like is compared with like.
        _ => Machine { devices, ..Machine::of_accelerator(kind, plugin.id()?, &described) },
    };
    let (mut contents, debug_options) = hlo::contents(&program, is_gpu)?;
    contents.bytes_accessed = program.bytes_accessed();
    Ok(Compiled { code: program.serialize()?, needs, memory, contents, debug_options })
}
