//! The tests and filters in which Jinja differs from MiniJinja.

use minijinja::{
    Environment, Error, Value,
    value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args},
};

use super::{methods, repr::text};

pub(super) fn add_to(environment: &mut Environment<'_>) {
    use ValueKind::{Iterable, Map, Plain, Seq, String, Undefined};
    let kinds: [(&str, &'static [ValueKind]); 3] = [
        ("iterable", &[Undefined, String, Seq, Map, Iterable]),
        ("sequence", &[Undefined, String, Seq, Map]),
        ("callable", &[Undefined, Plain]),
    ];
    for (name, kinds) in kinds {
        environment.add_test(name, move |value: &Value| kinds.contains(&value.kind()));
    }
    environment.add_filter("string", |value: &Value| match value.kind() {
        String => value.clone(),
        _ => text(value).into(),
    });
    environment.add_filter("trim", |value: &Value, letters: Option<Value>| {
        let trimmed = methods::of_string(&text(value), "strip", letters.as_slice())?;
        Ok::<_, Error>(if value.is_safe() {
            Value::from_safe_string(trimmed.to_string())
        } else {
            trimmed
        })
    });
    environment.add_filter("center", |value: &Value, width: Option<i64>| {
        methods::padded(&text(value), "center", width.unwrap_or(80), None)
    });
    environment.add_filter("join", join);
    environment.add_filter("forceescape", |value: &Value| escaped(&text(value).into()));
    for name in ["escape", "e"] {
        environment.add_filter(name, escaped);
    }
    for name in ["default", "d"] {
        environment.add_filter(name, default);
    }
}

fn join(items: &Value, separator: Option<&Value>, named: Kwargs) -> Result<String, Error> {
    let separator = separator.or(named.get("d")?).map(text).unwrap_or_default();
    let attribute: Option<&Value> = named.get("attribute")?;
    let spell = |item: Value| {
        attribute.map_or(Ok(item.clone()), |it| item.get_item(it)).map(|it| text(&it))
    };
    Ok(items.try_iter()?.map(spell).collect::<Result<Vec<_>, _>>()?.join(&separator))
}

pub(super) fn escaped(value: &Value) -> Value {
    if value.is_safe() {
        return value.clone();
    }
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    Value::from_safe_string(
        entities.iter().fold(text(value), |text, (from, to)| text.replace(*from, to)),
    )
}

fn default(value: &Value, args: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let args = args.into_values();
    let (given, named): (&[Value], Kwargs) = from_args(&args)?;
    let argument = |at: usize, name| Ok::<_, Error>(given.get(at).cloned().or(named.get(name)?));
    let if_false = argument(1, "boolean")?.is_some_and(|it| it.is_true());
    match value.is_undefined() || if_false && !value.is_true() {
        true => Ok(argument(0, "default_value")?.unwrap_or("".into())),
        false => Ok(value.clone()),
    }
}
