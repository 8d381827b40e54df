//! Feeding a program for repeated calls.

use std::time::{Duration, Instant};

use anyhow::Result;
use zmlc_runtime::{
    Arg, Array, Buffer, Executable, Output, Parameter, Profiler, Role, Shape, Value,
    shapes::AlignedBytes,
};

/// Calls a program over and over, with its inputs already on the device.
pub(super) struct Caller<'a> {
    executable: &'a Executable,
    inputs: Vec<(&'a str, Feed<'a>)>,
    previous: Option<Value>,
}

/// Where an input comes from.
enum Feed<'a> {
    Lent(Buffer),
    /// From the previous call's `result` if there is one, and otherwise made from `array` or zeros.
    Donated {
        result: Option<&'a str>,
        array: Option<&'a Array>,
    },
}

impl<'a> Caller<'a> {
    pub fn new(executable: &'a Executable, arrays: &'a [(String, Array)]) -> Result<Caller<'a>> {
        let signature = executable.signature();
        let mut unclaimed: Vec<&Output> = signature.outputs().iter().collect();
        let mut inputs = Vec::new();
        for (input, usual) in signature.inputs().zip(signature.usual_shapes()) {
            let array = arrays.iter().find(|(name, _)| *name == input.name).map(|(_, array)| array);
            let feed = match (input.role, array) {
                (Role::Donated, _) => Feed::Donated { result: claim(&mut unclaimed, input), array },
                (_, Some(array)) => Feed::Lent(executable.upload_input(&input.name, array)?),
                (_, None) => {
                    Feed::Lent(executable.upload_input(&input.name, &resident_zeros(&usual)?)?)
                }
            };
            inputs.push((input.name.as_str(), feed));
        }
        Ok(Caller { executable, inputs, previous: None })
    }

    /// Makes one call, and gives its time without that of preparing its arguments.
    pub fn call(&mut self, profiler: Option<&mut Profiler>) -> Result<Duration> {
        let (executable, mut previous) = (self.executable, self.previous.take());
        let mut args = Vec::with_capacity(self.inputs.len());
        for (name, feed) in &self.inputs {
            let arg: Arg<'_> = match (feed, &mut previous) {
                (Feed::Lent(buffer), _) => buffer.into(),
                (Feed::Donated { result: Some(result), .. }, Some(all)) => all.take(result)?.into(),
                (Feed::Donated { array: Some(array), .. }, _) => {
                    executable.upload_input(name, array)?.into()
                }
                (Feed::Donated { .. }, _) => executable.zeros(name)?.into(),
            };
            args.push((name, arg));
        }
        drop(previous);
        let args = Arg::named(args);

        let start = Instant::now();
        let results = match profiler {
            Some(profiler) => profiler.call(args)?,
            None => executable.call(args)?,
        };
        let elapsed = start.elapsed();
        self.previous = Some(results);
        Ok(elapsed)
    }
}

/// Takes the result that succeeds a donated input: the one of its name, or else the first that fits.
fn claim<'a>(unclaimed: &mut Vec<&'a Output>, input: &Parameter) -> Option<&'a str> {
    let fitting =
        unclaimed.iter().enumerate().filter(|(_, output)| input.shape.accepts(&output.shape));
    let (at, _) = fitting.min_by_key(|(_, output)| output.name != input.name)?;
    Some(&unclaimed.remove(at).name)
}

/// Pages that were never written all map to one page of zeros, which reads faster than real data.
fn resident_zeros(shape: &Shape) -> Result<Array> {
    let written = AlignedBytes::copy_of(Array::zeros(shape.clone())?.bytes())?;
    Ok(Array::from_bytes(shape.clone(), written)?)
}
