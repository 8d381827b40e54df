//! Telling a client, and whoever runs the server, that a model saw only a part of a text.

use zmlc_runtime::shapes::Escaped;

use crate::app::App;

/// The `warning` of a response whose list `name` had the items at `cut` shortened to `limit` tokens, if it had any.
pub(super) fn report(
    app: &App,
    model: &str,
    name: &str,
    cut: &[usize],
    limit: usize,
) -> Option<String> {
    if cut.is_empty() {
        return None;
    }
    let count = app.metrics.truncated(model);
    // Clients must not be able to flood the log.
    if count.get() == 0 {
        tracing::warn!(
            "`{}` sees only the first {limit} tokens of a text that was sent; zmlc_truncated_texts_total counts any more",
            Escaped(model)
        );
    }
    count.inc_by(cut.len() as u64);
    let items = Vec::from_iter(cut.iter().map(|index| format!("{name}[{index}]")));
    Some(format!("the model sees only the first {limit} tokens of {}", items.join(", ")))
}
