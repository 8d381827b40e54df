//! Many clients for a long time, and replicas behind a balancer.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::*;

/// A route, a request, the place of the answer in its response, and that answer.
type Case = (&'static str, Json, &'static str, Json);

fn cases() -> Vec<Case> {
    let generator = Generator::new(&loaded(0)).unwrap();
    let completions = (0..24).map(|index| {
        let (prompt, tokens) =
            (format!("{}{}", "the cat in ".repeat(index % 8 * 5), index / 8), 8 + 2 * index);
        let text = greedy(&generator, &generator.encode(&prompt).unwrap(), tokens);
        ("/v1/completions", completion(prompt, tokens), "/choices/0/text", text.into())
    });
    let rows = (1..6).map(|rows| inference::case(rows, rows, 2.0));
    let rows =
        rows.map(|(request, outputs)| ("/v2/models/rows/infer", request, "/outputs", outputs));
    completions.chain(rows).collect()
}

fn resident(process: &Process) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.0.id())).unwrap();
    let line = status.lines().find(|line| line.starts_with("VmRSS")).unwrap();
    1024 * line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
}

/// 64 clients, of which a tenth hang up or send bad JSON. Gives the memory after a fifth of the time, and at the end.
fn soak(time: Duration) -> [usize; 2] {
    let (sandbox, cases, start) = (with_files(), cases(), std::sync::OnceLock::new());
    let served = Served::new(&sandbox, "tiny.zmlc rows.zmlc --queue 40");
    let (client, [answered, refused]) = (served.client, [0, 0].map(AtomicUsize::new));
    let early = together(65, |index| {
        let (mut random, start) =
            (fastrand::Rng::with_seed(index as u64), start.get_or_init(Instant::now));
        if index == 64 {
            std::thread::sleep(time / 5);
            return resident(&served.process);
        }
        while start.elapsed() < time {
            let (route, request, place, expected) = random.choice(&cases).unwrap();
            let body = request.to_string();
            if index % 10 == 0 {
                match random.u8(..3) {
                    0 => drop(client.started(60_000)),
                    1 => drop(client.send(&format!("POST {route}"), "", body.as_bytes())),
                    _ => assert!([400, 429].contains(
                        &client.post(route, &&body[..random.usize(..body.len())]).status
                    )),
                }
                std::thread::sleep(Duration::from_millis(20));
                continue;
            }
            let response = client.post(route, &body);
            if response.status == 429 {
                refused.fetch_add(1, Relaxed);
                std::thread::sleep(Duration::from_millis(100));
            } else {
                assert_eq!(response.json().pointer(place), Some(expected));
                answered.fetch_add(1, Relaxed);
            }
        }
        0
    });
    eventually(|| client.metric("zmlc_requests_in_flight") == 0.0);
    let memory = [early[64], resident(&served.process)];
    println!("{answered:?} answers, {refused:?} refusals, and {memory:?} bytes");
    assert!(answered.into_inner() >= 40);
    served.process.terminate();
    assert!(!served.ended().contains("error"));
    memory
}

#[test]
fn rude_clients_harm_no_other() {
    soak(Duration::from_secs(2));
}

#[test]
#[ignore = "takes five minutes"]
fn memory_stays_flat() {
    let [early, late] = soak(Duration::from_secs(300));
    assert!(late <= early + (4 << 20), "{early} bytes grew to {late}");
}

#[test]
#[ignore = "needs nginx"]
fn no_request_is_lost_when_a_replica_behind_nginx_stops() {
    let (sandbox, cases) = (with_files(), cases());
    let replicas = [(); 2].map(|()| Served::new(&sandbox, "tiny.zmlc rows.zmlc"));
    let front = Client(std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    let manual = std::fs::read_to_string(repository("docs/serving.md")).unwrap();
    let recipe = manual.split_once("```nginx\n").unwrap().1.split_once("```").unwrap().0;
    let places = [("10.0.0.1:8080", replicas[0].client), ("10.0.0.2:8080", replicas[1].client)];
    let recipe = places
        .iter()
        .fold(recipe.to_owned(), |text, (from, to)| text.replace(from, &to.0.to_string()));
    let recipe = recipe.replace("listen 80;", &format!("listen {};", front.0));
    assert_eq!((recipe.matches("127.0.0.1:").count(), recipe.matches("10.0.0.").count()), (3, 0));
    let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|name| format!("{name}_temp_path {name};"));
    let process = "daemon off; master_process off; pid nginx.pid; events {}";
    sandbox.write(
        "nginx.conf",
        format!("{process} http {{ access_log off; {} {recipe} }}", folders.concat()),
    );
    let _nginx = Process(
        sandbox.command("/usr/sbin/nginx", "-p . -c nginx.conf -e nginx.log").spawn().unwrap(),
    );
    eventually(|| TcpStream::connect(front.0).is_ok());

    let (answered, is_over) = (AtomicUsize::new(0), AtomicBool::new(false));
    let [stopped, kept] = replicas;
    std::thread::scope(|scope| {
        let clients = scope.spawn(|| {
            together(16, |index| {
                let (mut random, start) = (fastrand::Rng::with_seed(index as u64), Instant::now());
                while !is_over.load(Relaxed) && start.elapsed() < Duration::from_secs(300) {
                    let (route, request, place, expected) = random.choice(&cases).unwrap();
                    assert_eq!(front.post(route, request).json().pointer(place), Some(expected));
                    assert_eq!(Response::read(front.started(100)).events().last().unwrap()["usage"]["completion_tokens"], 100);
                    answered.fetch_add(1, Relaxed);
                }
            })
        });
        eventually(|| {
            [&stopped, &kept]
                .iter()
                .all(|it| it.client.metric("zmlc_generated_tokens_total") > 3000.0)
        });
        stopped.process.terminate();
        assert!(!stopped.ended().contains("cut off"));
        let before = answered.load(Relaxed);
        eventually(|| answered.load(Relaxed) > before + 100 || clients.is_finished());
        is_over.store(true, Relaxed);
    });
}
