//! Saying how a program's arrays are split over a mesh of devices.

use zmlc_runtime::{Mesh, Shape, Signature, shapes::Escaped};

use crate::{Error, Result};

/// A [`Mesh`], and which named axes are split over which of its axes. See [`Program::sharded`](crate::Program::sharded).
///
/// Whatever no rule splits is copied to every device. XLA's partitioner works out the rest of the
/// program, and adds the collectives that it needs.
///
/// ```
/// use zmlc_compiler::{Sharding, prelude::*, runtime::{Mesh, PlatformKind, PlatformOptions}};
///
/// let sharding = Sharding::new(Mesh::new([("data", 2)])?).split("b", "data");
/// let program = trace_fn(|x| x.sum("b"), shape![b = 4; i32])?.sharded(&sharding)?;
///
/// let platform = Platform::new(&PlatformOptions::default().kind(PlatformKind::Cpu).cpu_devices(2))?;
/// let total = program.compile(&platform)?.call(Array::new(shape![4; i32], &[1, 2, 3, 4])?)?;
/// assert_eq!(total.item::<i32>()?, 10);
/// # Ok::<(), zmlc_compiler::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Sharding {
    mesh: Mesh,
    rules: Vec<Rule>,
}

#[derive(Debug, Clone)]
struct Rule {
    pattern: String,
    axis: String,
    over: String,
}

impl Sharding {
    /// With nothing split yet.
    pub fn new(mesh: Mesh) -> Sharding {
        Sharding { mesh, rules: Vec::new() }
    }

    /// Splits `axis` of every input, weight and output that has it, over the mesh axis `over`.
    pub fn split(self, axis: &str, over: &str) -> Sharding {
        self.split_in("*", axis, over)
    }

    /// Like [`split`](Self::split), for those whose full name matches `pattern`, in which `*` stands
    /// for any text. Where rules differ about one axis, the later one wins.
    pub fn split_in(mut self, pattern: &str, axis: &str, over: &str) -> Sharding {
        self.rules.push(Rule { pattern: pattern.into(), axis: axis.into(), over: over.into() });
        self
    }

    /// `aliases` has, for each input, the output that reuses its memory.
    pub(crate) fn apply(
        &self,
        signature: &Signature,
        aliases: &[Option<usize>],
    ) -> Result<Signature> {
        let mut used = vec![false; self.rules.len()];
        let mut split = |name: &str, shape: &Shape| {
            let mut split = vec![None; shape.rank()];
            for (rule, used) in self.rules.iter().zip(&mut used) {
                if let Some(axis) =
                    shape.position(&rule.axis).filter(|_| matches(&rule.pattern, name))
                {
                    (split[axis], *used) = (Some(rule.over.clone()), true);
                }
            }
            if split.iter().any(Option::is_some) { split } else { Vec::new() }
        };
        let (mut parameters, mut outputs) =
            (signature.parameters().to_vec(), signature.outputs().to_vec());
        for it in &mut parameters {
            it.split = split(it.source().map_or(&it.name, |source| &source.name), &it.shape);
        }
        outputs.iter_mut().for_each(|it| it.split = split(&it.name, &it.shape));
        for (input, output) in parameters.iter().zip(aliases) {
            output.iter().for_each(|&output| outputs[output].split = input.split.clone());
        }
        // A rule that does nothing is most likely a typo, and would silently cost memory.
        if let Some((Rule { pattern, axis, .. }, _)) =
            self.rules.iter().zip(used).find(|(_, used)| !used)
        {
            let among = if pattern == "*" {
                String::new()
            } else {
                format!(" matching `{}`", Escaped(pattern))
            };
            let problem =
                format!("no input, weight or output{among} has an axis `{}`", Escaped(axis));
            return Err(Error::from(zmlc_runtime::Error::Sharding(problem)));
        }
        let signature =
            Signature::new(parameters, outputs)?.with_custom_ops(signature.custom_ops().to_vec());
        Ok(signature.with_mesh(self.mesh.clone())?)
    }
}

fn matches(pattern: &str, name: &str) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == name };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = name.strip_prefix(first).and_then(|name| name.strip_suffix(last));
    let after = |text: &'_ str, piece| text.find(piece).map(|at| at + str::len(piece));
    inner.is_some_and(|inner| {
        middle.split('*').try_fold(0, |at, piece| Some(at + after(&inner[at..], piece)?)).is_some()
    })
}

#[test]
fn a_star_stands_for_any_text() {
    for pattern in ["a.b.c", "*", "a.*", "*.c", "a*c", "*.b.*", "a**b*c*", "*a.b.c"] {
        assert!(matches(pattern, "a.b.c"), "{pattern}");
    }
    for pattern in ["", "a.b", "b*", "*b", "*c*a*", "a.b*b.c"] {
        assert!(!matches(pattern, "a.b.c"), "{pattern}");
    }
}
