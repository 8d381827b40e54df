//! Listening, and stopping.

use std::{
    fmt,
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::{Semaphore, watch},
};
use zmlc_runtime::LoadedArtifact;

use crate::{
    Error, Repository, Result, ServerOptions,
    app::{App, STACK, apart},
    models::Pending,
    repository::Source,
    routes,
};

/// The bytes that a connection may hold for a client which has no room for them.
const UNSENT: u32 = 2 << 10;

/// A bound address, and the models that are to be served there.
pub struct Server {
    listener: std::net::TcpListener,
    address: SocketAddr,
    options: ServerOptions,
    models: Vec<Pending>,
    source: Option<Source>,
    stopper: Stopper,
}

/// Stops a [`Server`] from any thread.
#[derive(Debug, Clone, Default)]
pub struct Stopper(watch::Sender<u32>);

impl Stopper {
    /// The server takes no more connections, and finishes the requests that it has. A second call ends those too.
    pub fn stop(&self) {
        self.0.send_modify(|count| *count = count.saturating_add(1));
    }

    async fn called(&self, times: u32) {
        let _ = self.0.subscribe().wait_for(|&count| count >= times).await;
    }
}

impl Server {
    /// Takes an address such as `127.0.0.1:8080`. With port 0, the system picks one.
    pub fn bind(
        address: impl ToSocketAddrs + fmt::Debug,
        options: ServerOptions,
    ) -> Result<Server> {
        options.check()?;
        let listen = || {
            let listener = std::net::TcpListener::bind(&address)?;
            listener.set_nonblocking(true)?;
            socket2::SockRef::from(&listener).listen(1024)?;
            Ok((listener.local_addr()?, listener))
        };
        let (address, listener) = listen().map_err(Error::io(format!("listen on {address:?}")))?;
        Ok(Server {
            listener,
            address,
            options,
            models: Vec::new(),
            source: None,
            stopper: Stopper::default(),
        })
    }

    /// The address that it listens on.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves an artifact under `id`. If it is no text model, each entry beside its only one or `main` is the model `id:ENTRY`.
    pub fn add(&mut self, id: &str, model: &LoadedArtifact) -> Result<&mut Server> {
        for pending in Pending::all(id, model) {
            if id.is_empty() || self.models.iter().any(|known| known.id == pending.id) {
                return Err(Error::Model {
                    id: pending.id,
                    reason: "each model needs an id of its own".into(),
                });
            }
            self.models.push(pending);
        }
        Ok(self)
    }

    /// Serves all that `repository` lists now. On SIGHUP, it loads what is new or has changed there, and unloads what is gone.
    ///
    /// No request is lost: a model serves until its new version is warm, and those that have begun end on the old one.
    pub fn repository(&mut self, repository: impl Repository) -> Result<&mut Server> {
        self.source =
            Some(Source::new(Box::new(repository), |id, model| self.add(id, model).map(drop))?);
        Ok(self)
    }

    /// Gives every generator that it serves this [draft model](zmlc_text::EngineOptions::draft).
    pub fn draft(&mut self, draft: &zmlc_text::Generator) -> &mut Server {
        self.options.engine = self.options.engine.clone().draft(draft);
        self
    }

    /// A handle that ends [`run`](Self::run).
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
    }

    /// Warms the models up, answering 503 meanwhile, and serves them until it is stopped and drained.
    ///
    /// It blocks, on an async runtime of its own.
    pub fn run(self) -> Result<()> {
        // Blocking threads read requests. Few of them leave the cores to the models, and loading a model needs a deep stack.
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().max_blocking_threads(4).thread_stack_size(STACK).build();
        runtime.map_err(Error::io("start the server"))?.block_on(self.serve())
    }

    async fn serve(self) -> Result<()> {
        let Server { listener, address, options, models, source, stopper } = self;
        let hangups = (options.signals && source.is_some()).then(|| signal(SignalKind::hangup()));
        let hangups = hangups.transpose().map_err(Error::io("handle signals"))?;
        let listener = TcpListener::from_std(listener).map_err(Error::io("start the server"))?;
        for kind in [SignalKind::terminate(), SignalKind::interrupt()]
            .into_iter()
            .filter(|_| options.signals)
        {
            let (mut signals, stopper) =
                (signal(kind).map_err(Error::io("handle signals"))?, stopper.clone());
            tokio::spawn(async move {
                while signals.recv().await.is_some() {
                    stopper.stop();
                }
            });
        }
        if !address.ip().to_canonical().is_loopback() && options.keys.is_empty() {
            tracing::warn!(
                "{address} is open to other machines and has no API key, so anyone who reaches it can use it"
            );
        }
        tracing::info!("listening on http://{address}");

        let (app, connections) = (Arc::new(App::new(options, source)), GracefulShutdown::new());
        let warming = app.clone();
        let warming = async {
            let warmed = tokio::task::spawn_blocking(move || warming.replace("", models)).await;
            warmed.unwrap_or_else(|panic| std::panic::resume_unwind(panic.into_panic()))?;
            for (name, id) in app.options.aliases.iter().filter(|it| app.model(it.0).is_err()) {
                tracing::warn!("the alias `{name}` is for `{id}`, which is not being served");
            }
            tracing::info!("ready");
            if let Some((mut hangups, source)) = hangups.zip(app.source.as_ref()) {
                while hangups.recv().await.is_some() {
                    let (app, source) = (app.clone(), source.clone());
                    let follow = move |_: &_| {
                        source.follow(&app);
                        Ok(())
                    };
                    // A failure has been logged.
                    let _ = apart(follow).await;
                }
            }
            std::future::pending().await
        };
        let outcome = tokio::select! {
            failed = warming => failed,
            () = accept(listener, &app, &connections) => Ok(()),
            () = stopper.called(1) => Ok(()),
        };
        tracing::info!("stopping, once the requests in flight are done");
        let is_drained = tokio::select! {
            drained = tokio::time::timeout(app.options.drain_timeout, connections.shutdown()) => drained.is_ok(),
            () = stopper.called(2) => false,
        };
        if !is_drained {
            tracing::warn!("some requests were cut off");
        }
        outcome
    }
}

async fn accept(listener: TcpListener, app: &Arc<App>, connections: &GracefulShutdown) {
    let ServerOptions { idle_timeout, max_connections, .. } = app.options;
    let (places, router) = (Arc::new(Semaphore::new(max_connections)), routes::router(app));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(idle_timeout).max_buf_size(64 << 10);
    while let Ok(place) = places.clone().acquire_owned().await {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(250)).await;
                continue;
            }
        };
        // These fail only on a connection that is closed already.
        let _ = stream.set_nodelay(true);
        let _ = socket2::SockRef::from(&stream).set_tcp_user_timeout(Some(idle_timeout));
        // With megabytes of room for unsent events, a client that does not read would go unnoticed.
        let _ = socket2::SockRef::from(&stream).set_tcp_notsent_lowat(UNSENT);
        let service = TowerToHyperService::new(router.clone());
        let connection = connections.watch(http.serve_connection(TokioIo::new(stream), service));
        tokio::spawn(async move {
            if let Err(error) = connection.await {
                tracing::debug!("a connection ended: {error}");
            }
            drop(place);
        });
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").field("address", &self.address).finish_non_exhaustive()
    }
}
