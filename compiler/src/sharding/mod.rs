//! Saying how a program's arrays are split over a mesh of devices.

mod collectives;
mod factors;
mod partition;

use zmlc_runtime::{Mesh, Shape, Signature, shapes::Escaped};

pub(crate) use self::partition::partition;
use crate::{
    Error, Result,
    ir::{Binary, Block, Compare, Graph, Node, Op},
    passes::inline,
};

/// A [`Mesh`], and which named axes are split over which of its axes. See [`Program::sharded`](crate::Program::sharded).
///
/// Whatever no rule splits is copied to every device. The compiler works out each device's part of the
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
    /// The axis of the mesh for the splits that weights declare.
    declared: Option<String>,
}

#[derive(Debug, Clone)]
struct Rule {
    pattern: String,
    axis: Which,
    over: String,
}

#[derive(Debug, Clone)]
enum Which {
    Named(String),
    At(usize),
}

impl Sharding {
    /// With nothing split yet.
    pub fn new(mesh: Mesh) -> Sharding {
        Sharding { mesh, rules: Vec::new(), declared: None }
    }

    /// Splits `axis` of every input, weight and output that has it, over the mesh axis `over`.
    pub fn split(self, axis: &str, over: &str) -> Sharding {
        self.split_in("*", axis, over)
    }

    /// Like [`split`](Self::split), for those whose full name matches `pattern`, in which `*` stands
    /// for any text. Where rules differ about one axis, the later one wins.
    pub fn split_in(mut self, pattern: &str, axis: &str, over: &str) -> Sharding {
        self.rules.push(Rule {
            pattern: pattern.into(),
            axis: Which::Named(axis.into()),
            over: over.into(),
        });
        self
    }

    /// Like [`split_in`](Self::split_in), for the axis at this position. Those of an imported model have no names.
    pub fn split_at(mut self, pattern: &str, axis: usize, over: &str) -> Sharding {
        self.rules.push(Rule { pattern: pattern.into(), axis: Which::At(axis), over: over.into() });
        self
    }

    /// Splits each weight along the axis that its module [declares](crate::Tree::split_along), if that divides evenly. Any rule overrides it.
    pub fn split_declared(self, over: &str) -> Sharding {
        Sharding { declared: Some(over.into()), ..self }
    }

    /// `aliases` has, for each input, the output that reuses its memory.
    pub(crate) fn apply(
        &self,
        signature: &Signature,
        aliases: &[Option<usize>],
    ) -> Result<Signature> {
        let mut used = vec![false; self.rules.len()];
        let mut split = |name: &str, shape: &Shape, declared: Option<usize>| {
            let mut split = vec![None; shape.rank()];
            if let Some((axis, over)) = declared.zip(self.declared.as_ref()) {
                let parts = self.mesh.axes().find(|it| it.0 == over).map_or(1, |it| it.1);
                split[axis] = shape.dims()[axis].size().is_multiple_of(parts).then(|| over.clone());
            }
            for (rule, used) in self.rules.iter().zip(&mut used) {
                let axis = match &rule.axis {
                    Which::Named(name) => shape.position(name),
                    Which::At(axis) => Some(*axis).filter(|&it| it < shape.rank()),
                };
                if let Some(axis) = axis.filter(|_| matches(&rule.pattern, name)) {
                    // An array is split over an axis of the mesh only once.
                    declared
                        .iter()
                        .filter(|_| self.declared.as_ref() == Some(&rule.over))
                        .for_each(|&it| split[it] = None);
                    (split[axis], *used) = (Some(rule.over.clone()), true);
                }
            }
            if split.iter().any(Option::is_some) { split } else { Vec::new() }
        };
        let (mut parameters, mut outputs) =
            (signature.parameters().to_vec(), signature.outputs().to_vec());
        for it in &mut parameters {
            it.split = split(
                it.source().map_or(&it.name, |source| &source.name),
                &it.shape,
                it.source().and_then(|it| it.split),
            );
        }
        outputs.iter_mut().for_each(|it| it.split = split(&it.name, &it.shape, None));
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
            let axis = match axis {
                Which::Named(name) => format!("`{}`", Escaped(name)),
                Which::At(axis) => axis.to_string(),
            };
            let problem = format!("no input, weight or output{among} has an axis {axis}");
            return Err(Error::from(zmlc_runtime::Error::Sharding(problem)));
        }
        if self.declared.is_some()
            && parameters.iter().all(|it| it.source().is_none_or(|it| it.split.is_none()))
        {
            return Err(zmlc_runtime::Error::Sharding("no weight declares a split".into()).into());
        }
        let signature =
            Signature::new(parameters, outputs)?.with_custom_ops(signature.custom_ops().to_vec());
        Ok(signature.with_mesh(self.mesh.clone())?)
    }
}

/// After a custom op has failed, the devices finish the call with its results unwritten, so those must not decide when a loop ends.
pub(crate) fn check_loops(graph: &Graph) -> Result<()> {
    let is_counted = |node: &Node| {
        let [test, body] = [0, 1].map(|at| &node.regions[at].block);
        let counts = |block: &Block, op: Op| {
            let maker = |id| block.nodes.iter().find(|it| it.results.contains(&id));
            maker(block.results[0]).is_some_and(|it| {
                it.op == op
                    && it.operands[0] == block.arguments[0]
                    && maker(it.operands[1]).is_some_and(|it| matches!(it.op, Op::Constant(_)))
            })
        };
        counts(test, Op::Compare(Compare::Lt)) && counts(body, Op::Binary(Binary::Add))
    };
    let gives = |node: &Node| matches!(node.op, Op::Custom(_)) && !node.results.is_empty();
    let may_hang = |node: &Node| {
        node.op == Op::While
            && node.regions.iter().any(|it| it.block.any(&gives))
            && !is_counted(node)
    };
    let mut flat = graph.clone();
    inline(&mut flat);
    match flat.main.any(&may_hang) {
        true => Err(zmlc_runtime::Error::Sharding(
            "a custom op with results is called in a loop whose turns are not counted".into(),
        )
        .into()),
        false => Ok(()),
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
