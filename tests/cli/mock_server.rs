//! A server with OpenAI's API on loopback, whose replies a test decides.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

#[derive(Clone)]
pub struct Request {
    /// How many came before it.
    pub number: usize,
    pub path: String,
    pub head: String,
    pub body: Value,
}

/// A status line's end with any further headers, and a body. With none, the connection is dropped.
pub type Reply = Option<(String, String)>;

pub fn ok(body: impl ToString) -> Reply {
    Some(("200 OK".into(), body.to_string()))
}

pub fn failure(status: &str, message: &str) -> Reply {
    Some((status.into(), json!({ "error": { "message": message } }).to_string()))
}

#[derive(Default)]
pub struct Heard {
    pub requests: Mutex<Vec<Request>>,
    open: AtomicUsize,
    pub most_open: AtomicUsize,
}

pub struct MockServer {
    /// `http://127.0.0.1:PORT`
    pub address: String,
    pub heard: Arc<Heard>,
}

fn serve(mut stream: TcpStream, heard: &Heard, reply: &dyn Fn(&Request) -> Reply) -> Option<()> {
    let mut reader = BufReader::new(&stream);
    let head =
        Vec::from_iter(reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    let path = head.first()?.split(' ').nth(1)?.to_owned();
    let (status, text) = if path.starts_with("/v1/models") {
        ok(json!({ "data": [{ "id": "tiny" }] }))?
    } else {
        let mut all = heard.requests.lock().unwrap();
        let request = Request {
            number: all.len(),
            path,
            head: head.join("\n"),
            body: serde_json::from_slice(&body).unwrap_or_default(),
        };
        all.push(request.clone());
        drop(all);
        heard.most_open.fetch_max(heard.open.fetch_add(1, SeqCst) + 1, SeqCst);
        let own = reply(&request);
        heard.open.fetch_sub(1, SeqCst);
        own?
    };
    write!(stream, "HTTP/1.1 {status}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{text}", text.len())
        .ok()
}

impl MockServer {
    pub fn start(reply: impl Fn(&Request) -> Reply + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let own =
            Self { address: format!("http://{}", listener.local_addr().unwrap()), heard: Arc::default() };
        let (heard, reply) = (own.heard.clone(), Arc::new(reply));
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (heard, reply) = (heard.clone(), reply.clone());
                std::thread::spawn(move || serve(stream, &heard, &*reply));
            }
        });
        own
    }

    pub fn requests(&self) -> Vec<Request> {
        self.heard.requests.lock().unwrap().clone()
    }
}
