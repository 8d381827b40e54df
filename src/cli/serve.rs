//! `zmlc serve`.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use zmlc_runtime::{Artifact, LoadOptions, PlatformOptions, weights::internal::file};
use zmlc_server::{Server, ServerOptions};

use super::{
    plugin,
    shelf::{Places, Shelf, version},
    stdin,
    tasks::engine::EngineFlags,
};

/// Serve artifacts over HTTP: text models through OpenAI's API, and any other through the Open Inference Protocol
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  zmlc serve smol.zmlc minilm.zmlc --port 8080\n  zmlc serve hf://HuggingFaceTB/SmolLM2-135M-Instruct\n\nSIGHUP loads the files that are new or have changed, and unloads those that are gone.\n\nEnvironment:\n  ZMLC_API_KEY  keys, one on each line; every request must have one, as `Authorization: Bearer KEY`"
)]
pub(super) struct Args {
    /// Artifacts, folders of them, or hf://org/name; a model's id is its file's name without the extension, or org/name
    #[arg(required = true, value_name = "FILE", value_parser = stdin::or_path())]
    files: Vec<PathBuf>,
    /// The address to listen on; 0.0.0.0 opens it to other machines
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// With 0, the system picks one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The most requests that a model works on at once; by default a generator's largest batch, or 16
    #[arg(long, value_name = "N")]
    parallel: Option<usize>,
    /// The most that wait for a model beside those; any more get 429. The default is 64
    #[arg(long, value_name = "N")]
    queue: Option<usize>,
    /// A file with an API key on each line, instead of ZMLC_API_KEY; may be repeated. Keys share no cached prompts
    #[arg(long, value_name = "FILE", value_parser = stdin::or_path())]
    api_key_file: Vec<PathBuf>,
    /// Another name for a model, such as gpt-4o=smol; may be repeated
    #[arg(long = "alias", value_name = "NAME=ID", value_parser = alias)]
    aliases: Vec<[String; 2]>,
    /// Let the web pages of this origin call the server, or with * those of all; may be repeated
    #[arg(long = "cors-origin", value_name = "ORIGIN")]
    origins: Vec<String>,
    /// Let clients load and unload the given artifacts, and those in the given folders
    #[arg(long)]
    model_control: bool,
    /// The most bytes of responses that are kept for each key, for previous_response_id; the default is 64 MiB
    #[arg(long, value_name = "BYTES")]
    response_store: Option<usize>,
    /// The most bytes in a request's body; the default is 16 MiB
    #[arg(long, value_name = "BYTES")]
    max_body: Option<usize>,
    /// The most open connections; the default is 1000
    #[arg(long, value_name = "N")]
    max_connections: Option<usize>,
    /// How long a client may stay silent, or take to send a body; the default is 30
    #[arg(long, value_name = "SECONDS")]
    idle_timeout: Option<u64>,
    /// How long requests may go on after SIGTERM; the default is 120
    #[arg(long, value_name = "SECONDS")]
    drain_timeout: Option<u64>,
    /// Fail instead of compiling if there is no native code for this machine
    #[arg(long)]
    strict: bool,
    /// Makes the random operators of a model repeatable, for requests that come in the same order
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Map snapshots of the files, which processes share, instead of copying them into memory
    #[arg(long)]
    map: bool,
    #[command(flatten)]
    engine: EngineFlags,
}

impl Args {
    fn keys(&self) -> Result<Vec<String>> {
        // A list without any is one empty key, which the server refuses.
        let listed = |text: &str| {
            let keys = text.split(['\r', '\n']).map(str::trim).filter(|key| !key.is_empty());
            let keys = Vec::from_iter(keys.map(String::from));
            if keys.is_empty() { vec![String::new()] } else { keys }
        };
        if self.api_key_file.is_empty() {
            let keys = std::env::var_os("ZMLC_API_KEY");
            return Ok(keys.map(|it| listed(&it.to_string_lossy())).unwrap_or_default());
        }
        let read = |path| fs::read(path).and_then(|content| Ok(listed(&file::text(&content)?)));
        // Without the path, in case the key was given in its place.
        let keys: Result<Vec<_>, _> = self.api_key_file.iter().map(read).collect();
        Ok(keys.context("cannot read the file of --api-key-file")?.concat())
    }

    fn options(&self) -> Result<ServerOptions> {
        let mut options =
            ServerOptions::default().stop_on_signals(true).model_control(self.model_control);
        options = self.aliases.iter().fold(options, |all, [name, id]| all.alias(name, id));
        options = self.origins.iter().fold(options, ServerOptions::cors_origin);
        options = self.response_store.into_iter().fold(options, ServerOptions::response_store);
        options = self.keys()?.into_iter().fold(options, ServerOptions::api_key);
        options = self.parallel.into_iter().fold(options, ServerOptions::parallel);
        options = self.engine.cache_memory().into_iter().fold(options, ServerOptions::cache_memory);
        if self.engine.no_speculation {
            options = options.speculate(false);
        }
        options = self.queue.into_iter().fold(options, ServerOptions::queue);
        options = self.max_body.into_iter().fold(options, ServerOptions::max_body);
        options = self.max_connections.into_iter().fold(options, ServerOptions::max_connections);
        options = self
            .idle_timeout
            .map(Duration::from_secs)
            .into_iter()
            .fold(options, ServerOptions::idle_timeout);
        Ok(self
            .drain_timeout
            .map(Duration::from_secs)
            .into_iter()
            .fold(options, ServerOptions::drain_timeout))
    }
}

fn alias(text: &str) -> Result<[String; 2], &'static str> {
    let parts = text.split_once('=').filter(|it| !it.0.is_empty() && !it.1.is_empty());
    parts.map(|it| [it.0.into(), it.1.into()]).ok_or("it must be NAME=ID")
}

pub(super) fn run(args: &Args) -> Result<()> {
    let open: fn(&Path) -> _ =
        if args.map { |it| Artifact::open(it) } else { |it| Artifact::read(it) };
    let (options, places) = (args.options()?, Places::new(&args.files)?);
    let opened =
        places.files(true)?.into_iter().map(|(id, path)| Ok((id, (version(&path), open(&path)?))));
    let opened: BTreeMap<_, _> = opened.collect::<Result<_>>()?;
    let mut server = Server::bind((args.host.as_str(), args.port), options)?;
    let devices = opened.values().map(|it| it.1.device_count()).max().unwrap_or(1);
    let platform = plugin::platform(&PlatformOptions::default().cpu_devices(devices))?;
    if let Some(draft) = args.engine.draft(&platform, args.strict)? {
        server.draft(&draft);
    }
    let options =
        args.seed.into_iter().fold(LoadOptions::default().strict(args.strict), LoadOptions::seed);
    server.repository(Shelf { places, opened: opened.into(), open, platform, options })?;
    Ok(server.run()?)
}
