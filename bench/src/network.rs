//! The first result of an artifact's entry, which the driver compares with ONNX Runtime.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::json;
use zmlc::{Arg, PlatformKind, PlatformOptions, prelude::*};

use crate::protocol::{self, measure};

/// Times calls from inputs on the host to the result on the host. A case names a file of inputs,
/// whose names pick the entry and whose shapes the bucket.
pub fn serve(path: &str, options: &PlatformOptions) -> Result<()> {
    let artifact = Artifact::open(path)?;
    let model = artifact.load(&Platform::new(&options.clone().kind(PlatformKind::Cpu))?);
    protocol::serve(|case, args| {
        let [file] = args else { bail!("the case {case} takes one file of inputs") };
        let file = Weights::open(file)?;
        let given = artifact.entries().find_map(|entry| {
            let inputs = entry.buckets().next()?.signature().inputs();
            let inputs = inputs.map(|it| Some((it.name.as_str(), file.read(&it.name).ok()?)));
            Some((entry, inputs.collect::<Option<Vec<_>>>()?))
        });
        let (entry, inputs) = given.context("no entry takes the inputs in the file")?;
        let shapes: Vec<Shape> = inputs.iter().map(|(_, array)| array.shape().clone()).collect();
        let executable = model.entry_for(entry.name(), &shapes)?;
        let call =
            || anyhow::Ok(executable.call(Arg::named(inputs.clone()))?.leaves()[0].1.to_array()?);
        Ok(match case {
            "result" => json!({ "result": call()?.as_slice::<f32>()? }),
            "time" => json!({ "seconds": measure(|| call().map(drop))? }),
            "rehearse" => {
                let (start, mut outcome) = (Instant::now(), Ok(()));
                let jobs = zmlc_kernels::rehearse(|| outcome = call().map(drop));
                let seconds = outcome.map(|()| start.elapsed().as_secs_f64())?;
                let jobs = jobs.iter().map(|it| {
                    (it.threads, Vec::from_iter(it.tasks.iter().map(Duration::as_secs_f64)))
                });
                json!({ "seconds": seconds, "jobs": Vec::from_iter(jobs) })
            }
            _ => bail!("unknown case {case}"),
        })
    })
}
