"""`effort serve`: an OpenAI-compatible server."""

import argparse

from effort.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    port = options.bounded(int, 0, 65535)
    parser.add_argument("--port", type=port, default=8080, help="default: 8080; 0 picks a free one")
    options.add_sampling(parser, max_tokens=512)


def run(args: argparse.Namespace) -> None:
    from effort.runtime.loading import load
    from effort.serve.server import Server

    loaded = load(args.model, ranks=args.ranks, backend=args.backend, revision=args.revision)
    defaults = {
        key: getattr(args, key) for key in ("model", "effort", "temp", "top_p", "max_tokens")
    }
    with Server(args.host, args.port, *loaded, **defaults) as server:
        host = f"[{args.host}]" if ":" in args.host else args.host
        print(loaded[0].description)
        print(f"serving at http://{host}:{server.server_address[1]}/v1", flush=True)
        server.serve_forever()
