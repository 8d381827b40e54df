//! Tensor parallelism: each device has some of the heads and some of the MLP's width, so a layer needs two sums across them.

use zmlc_compiler::{
    Error, Result, Sharding,
    runtime::{Mesh, Signature},
};

use super::Config;

const MODEL: &str = "model";

pub(crate) fn sharding(config: &Config, signature: &Signature, devices: usize) -> Result<Sharding> {
    let (mesh, heads) = (Mesh::new([(MODEL, devices)])?, config.kv_heads);
    if !heads.is_multiple_of(devices) {
        let counts =
            (1..=heads).filter(|&count| heads.is_multiple_of(count)).map(|count| count.to_string());
        return Err(Error::Invalid(format!(
            "the model's {heads} key heads cannot be split over {devices} devices\n  help: choose from {}",
            counts.collect::<Vec<_>>().join(", ")
        )));
    }
    let mut sharding = Sharding::new(mesh).split_in("cache.*", "h", MODEL);
    for weight in signature.weights() {
        let axis = match weight.name.rsplit('.').collect::<Vec<_>>()[..] {
            [_, "experts", ..] => continue,
            [_, "q_proj" | "k_proj" | "v_proj" | "gate_proj" | "up_proj" | "lm_head", ..] => "out",
            ["weight", "o_proj" | "down_proj", ..] => "d",
            [_, "embed_tokens", ..] => "vocab",
            _ => continue,
        };
        // An odd vocabulary, or blocks that do not come out even, stay whole on every device.
        if weight.shape.dim(axis).is_ok_and(|size| size.is_multiple_of(devices)) {
            sharding = sharding.split_in(&weight.name, axis, MODEL);
        }
    }
    Ok(sharding)
}
