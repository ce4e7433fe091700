"""Cells that run out of memory, of the kinds that people report, scaled down. A model wrote them."""

from cell_runner import Cell

SMALL_GPT2 = """
from transformers import GPT2Config, GPT2LMHeadModel
off = dict(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(GPT2Config(n_layer=6, n_embd=48, n_head=2, vocab_size=4000, **off)).eval()
ids = torch.randint(4000, (8, 64))
"""
GRADIENTS = "model.transformer.h[0].mlp.c_fc.weight.grad"
CELLS = [
    Cell(
        "a language model as loaded, in eval mode, with its backward pass on the next line",
        20,
        SMALL_GPT2,
        """
    out = model(ids, labels=ids)
    out.loss.backward()
    """,
        GRADIENTS,
        {
            "micro-batch": [
                ("out = model(ids, labels=ids)", "for part in ids.split({rows}):"),
                ("out.loss.backward()", "    (model(part, labels=part).loss * len(part) / len(ids)).backward()"),
            ]
        },
        r"out = model.*batch of 8 ",
    ),
    Cell(
        "predictions collected without eval() or no_grad",
        12,
        "model, loader = mlp(32, 256, 256, 10), torch.randn(40, 256, 32)",
        """
        preds = []
        for xb in loader:
            preds.append(model(xb))
        """,
        "torch.cat(preds)",
        {"no_grad": [("preds.append(", "with torch.no_grad(): preds.append(")]},
        r"preds.append.*`preds` keeps",
    ),
    Cell(
        "AdamW's first step",
        18,
        "model, x = mlp(*[512] * 7), torch.randn(4, 512)\nbefore = weights(model)",
        """
        optimizer = torch.optim.AdamW(model.parameters())
        model(x).square().mean().backward()
        optimizer.step()
        """,
        "not weights(model).equal(before)",
        {"optimizer": [("AdamW", "Adafactor")]},
        r"optimizer.step.*`optimizer` keeps",
    ),
    Cell(
        "a training loop that keeps each out, and already uses loss.item()",
        10,
        "model, data = nn.Linear(16, 500), torch.randn(40, 256, 16)\nopt = torch.optim.SGD(model.parameters(), 0.1)",
        """
        outputs, losses = [], []
        for xb in data:
            out = model(xb)
            loss = F.cross_entropy(out, xb.argmax(1))
            opt.zero_grad()
            loss.backward()
            opt.step()
            losses.append(loss.item())
            outputs.append(out)
        """,
        "torch.tensor(losses)",
        {"kept results": [("append(out)", "append(out.argmax(1))")]},
        r"outputs.append.*`outputs` grows by 500 KiB",
    ),
    Cell(
        "the same after train(), called with input_ids=",
        12,
        SMALL_GPT2 + "model.train()",
        "model(input_ids=ids, labels=ids).loss.backward()",
        GRADIENTS,
        {
            "micro-batch": [
                ("model(input_ids=ids, labels=ids)", "for part in ids.split({rows}): (model(part, labels=part)"),
                (".loss.", ".loss * len(part) / len(ids))."),
            ]
        },
        r"batch of 8 ",
    ),
    Cell(
        "a GRU that carries h over, with retain_graph=True",
        6,
        "gru, data = nn.GRU(16, 128, batch_first=True), torch.randn(14, 64, 4, 16)",
        """
        h, losses = None, []
        for xb in data:
            out, h = gru(xb, h)
            loss = out.square().mean()
            loss.backward(retain_graph=True)
            losses.append(loss.item())
        """,
        "torch.tensor(losses)",
        {"detach": [("backward(retain_graph=True)", "backward(); h = h.detach()")]},
        r"gru\(xb, h\).*`h = h.detach\(\)`",
    ),
    Cell(
        "a sequence-first TransformerEncoder, with a batch of 16",
        16,
        """
        layer = nn.TransformerEncoderLayer(32, 2, 128, dropout=0)
        model, x = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False), torch.randn(256, 16, 32)
        """,
        "model(x)[..., 0].square().mean().backward()",
        "model.layers[0].linear1.weight.grad",
        {
            "micro-batch": [
                ("model(x)", "for part in x.split({rows}, dim=1): (model(part)"),
                (".mean()", ".mean() * {rows} / 16)"),
            ]
        },
        r"batch of 16 .*micro_batch=[48]`",
    ),
    Cell(
        "all pairwise distances by broadcasting",
        8,
        "a, b = torch.randn(400, 64), torch.randn(300, 64)",
        "distances = ((a[:, None] - b[None]) ** 2).sum(-1)",
        "distances",
        {"chunks": [("((a[", "torch.cat([((part["), (".sum(-1)", ".sum(-1) for part in a.split({rows})])")]},
        r"400 × 300 × 64",
    ),
    Cell(
        "a validation loss that is added up as a tensor, after each epoch of training",
        10,
        """
        model, data, held_out = mlp(32, 256, 256, 32), torch.randn(2, 256, 32), torch.randn(24, 256, 32)
        opt = torch.optim.Adam(model.parameters())
        """,
        """
        for epoch in range(2):
            for xb in data:
                opt.zero_grad()
                F.mse_loss(model(xb), xb).backward()
                opt.step()
            total = 0
            for xb in held_out:
                total += F.mse_loss(model(xb), xb)
        """,
        "total",
        {"no_grad": [("total +=", "with torch.no_grad(): total +=")]},
        r"total \+=.*`total` keeps",
    ),
    Cell(
        "the first token's features, kept as a slice of all",
        8,
        "model, data = nn.Embedding(100, 128), torch.randint(100, (30, 32, 64))",
        """
        features = []
        with torch.no_grad():
            for ids in data:
                hidden = model(ids)
                features.append(hidden[:, 0])
        """,
        "torch.cat(features)",
        {"slices": [("[:, 0]", "[:, 0].clone()")]},
        r"features.append.*`features` holds slices",
    ),
    Cell(
        "losses summed over an epoch, with one backward pass",
        10,
        "model, data = mlp(32, 256, 256, 32), torch.randn(20, 256, 32)",
        """
        total = 0
        for xb in data:
            total = total + F.mse_loss(model(xb), xb)
        total.backward()
        """,
        "model[0][0].weight.grad",
        {
            "summed losses": [
                ("total = total + F.mse_loss(model(xb), xb)", "F.mse_loss(model(xb), xb).backward()"),
                ("total.backward()", ""),
            ]
        },
        r"`total` keeps",
    ),
    Cell(
        "a whole test set in one call, without no_grad",
        6,
        "model, x = mlp(16, 256, 256, 256, 4).eval(), torch.randn(6000, 16)",
        "scores = model(x)",
        "scores",
        {
            "no_grad": [("scores =", "with torch.no_grad(): scores =")],
            "micro-batch": [("model(x)", "torch.cat([model(part) for part in x.split({rows})])")],
        },
        r"Make both",
    ),
    Cell(
        "one long sequence through many blocks",
        12,
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks = nn.ModuleList(mlp(32, 128, 32) for _ in range(12))
                self.call = lambda block, x: block(x)
            def forward(self, x):
                for block in self.blocks:
                    x = x + self.call(block, x)
                return x
        model, x = Net(), torch.randn(1, 2048, 32)
        """,
        "model(x).square().mean().backward()",
        "model.blocks[0][0][0].weight.grad",
        {"recomputation": [("model(x)", "model.call = lambda f, x: checkpoint(f, x, use_reentrant=False)\nmodel(x)")]},
        r"each block in `blocks`",
    ),
    Cell(
        "raw data that stays in a variable during training",
        14,
        "model = nn.Linear(8, 256)",
        """
        raw = torch.randn(1024, 2560)
        x = raw[:, :8].clone()
        for step in range(2):
            model(x).tanh().exp().square().mean().backward()
        """,
        "model.weight.grad",
        {"del": [("for step", "del raw\nfor step")]},
        r"`del raw`",
    ),
    Cell(
        "a backbone that is in no optimizer, but was never frozen",
        8,
        """
        backbone, head, data = mlp(64, *[256] * 6), nn.Linear(256, 4), torch.randn(3, 512, 64)
        opt = torch.optim.SGD(head.parameters(), 0.1)
        """,
        """
        for xb in data:
            opt.zero_grad()
            head(backbone(xb)).square().mean().backward()
            opt.step()
        """,
        "weights(head)",
        {"freeze": [("for xb", "backbone.requires_grad_(False)\nfor xb")]},
        r"weights in `backbone`",
    ),
]
