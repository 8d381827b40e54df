//! The order in which steps run, and when their results die.

use zmlc_kernel_abi::Plan;

/// One step to run.
pub(super) struct Turn {
    pub step: usize,
    /// The steps that no later turn reads, which may include this one.
    pub dead: Vec<usize>,
}

/// What `wanted` needs, each step once. One of them is finished before the next is begun, so few
/// intermediates are alive at a time.
pub(super) fn schedule(plan: &Plan, wanted: impl IntoIterator<Item = usize>) -> Vec<Turn> {
    let (mut order, mut stack) = (Vec::new(), Vec::new());
    let mut last_use: Vec<Option<usize>> = vec![None; plan.steps.len()];
    for root in wanted {
        stack.extend(last_use[root].is_none().then_some((root, 0)));
        while let Some((step, next)) = stack.pop() {
            let operands = &plan.steps[step].operands;
            if let Some(&operand) = operands.get(next) {
                stack.push((step, next + 1));
                stack.extend(last_use[operand].is_none().then_some((operand, 0)));
            } else {
                operands.iter().chain([&step]).for_each(|&used| last_use[used] = Some(order.len()));
                order.push(Turn { step, dead: Vec::new() });
            }
        }
    }
    for (step, turn) in last_use.into_iter().enumerate() {
        if let Some(turn) = turn {
            order[turn].dead.push(step);
        }
    }
    order
}
