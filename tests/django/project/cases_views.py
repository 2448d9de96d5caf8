from typing import ClassVar

from asgiref.sync import async_to_sync
from django.contrib.auth.decorators import login_required
from django.contrib.auth.mixins import LoginRequiredMixin
from django.core.files.uploadedfile import SimpleUploadedFile
from django.http import HttpResponse, JsonResponse
from django.middleware.csrf import get_token
from django.template import engines
from django.template.response import TemplateResponse
from django.test import Client, RequestFactory, TestCase, modify_settings
from django.utils.decorators import method_decorator
from django.utils.deprecation import MiddlewareMixin
from django.views import View
from django.views.generic import CreateView

from onceward.web.django import IdempotentMixin, idempotent
from tests.django.project.models import Payment
from tests.django.project.support import assert_problem, is_replay, pay, run_as


class Branding(MiddlewareMixin):
    def process_template_response(self, request, response):
        response.context_data["brand"] += "!"
        return response


@run_as(TestCase)
class Views:
    def test_a_function_view_is_protected_for_unsafe_methods_only(self):
        self.serve(idempotent(lambda request: pay()))
        for count, method in enumerate(("post", "put", "patch", "delete"), 1):
            self.assert_once(key=method, method=method, payments=count)
        assert self.client.get("/").status_code == 201

    def test_a_replay_does_not_skip_login(self):
        self.serve(login_required(idempotent(lambda request: pay())))
        self.assert_once()
        self.client.logout()
        assert self.send().status_code == 302

    def test_an_anonymous_caller_has_no_scope(self):
        self.serve(idempotent(lambda request: pay()))
        self.client.logout()
        assert_problem(self.send(), 500, "setup", "not logged in")

    def test_a_generic_view_with_the_mixin(self):
        class Create(IdempotentMixin, LoginRequiredMixin, CreateView):
            model, fields, success_url = Payment, ("amount",), "/paid/{id}"

        self.serve(Create.as_view())
        first, retry = (self.client.post("/", {"amount": 5}, headers={"Idempotency-Key": "k"}) for _ in "12")
        assert (retry.status_code, retry["Location"], is_replay(retry)) == (302, first["Location"], True)
        assert Payment.objects.get().amount == 5

    def test_the_decorator_on_a_class_a_method_or_through_method_decorator(self):
        class Plain(View):
            def post(self, request):
                return pay()

        class OnMethod(View):
            post = idempotent(Plain.post)

        on_class = idempotent(type("OnClass", (Plain,), {}))
        through = method_decorator(idempotent, name="post")(type("Through", (Plain,), {}))
        for count, kind in enumerate((OnMethod, on_class, through), 1):
            self.serve(kind.as_view())
            self.assert_once(key=kind.__name__, payments=count)

    def test_options_of_a_class(self):
        class Replace(IdempotentMixin, View):
            idempotency: ClassVar = {"methods": ["put"], "required": False, "scope": lambda request: "all"}

            def put(self, request):
                return pay()

        self.serve(Replace.as_view())
        self.client.logout()
        self.assert_once(method="put")
        assert self.send(None, method="put").status_code == 201

    def test_a_template_is_rendered_once_before_the_commit_with_its_middleware(self):
        @self.serve
        @idempotent
        def view(request):
            pay()
            template = engines["django"].from_string("{{ brand }} {{ check }}")
            return TemplateResponse(request, template, {"brand": "Acme", "check": check})

        def check():
            return 1 / divisor

        with modify_settings(MIDDLEWARE={"append": f"{__name__}.Branding"}):
            divisor = 0
            assert self.send().status_code == 500
            divisor = 1
            assert self.assert_once(200).content == b"Acme! 1.0"

    def test_an_upload_that_the_csrf_check_has_parsed(self):
        @self.serve
        @idempotent
        def view(request):
            if request.method == "GET":
                return HttpResponse(get_token(request))
            return pay(amount=len(request.FILES["scan"].read()))

        client = Client(enforce_csrf_checks=True, headers={"Idempotency-Key": "k"})
        client.force_login(self.user)

        def upload(content):
            token = client.get("/").content.decode()
            return client.post("/", {"csrfmiddlewaretoken": token, "scan": SimpleUploadedFile("a", content)})

        assert upload(b"abc").status_code == 201
        assert is_replay(upload(b"abc"))
        assert_problem(upload(b"abd"), 422, "key-reused")
        assert Payment.objects.get().amount == 3

    def test_the_view_can_still_read_the_body_either_way(self):
        for key, read in [("body", lambda request: request.body), ("read", lambda request: request.read())]:
            self.serve(idempotent(lambda request, read=read: HttpResponse(read(request))))
            assert self.assert_once(200, 0, key=key).content == b'{"amount": 10}'

    def test_a_view_called_without_the_handler(self):
        request = RequestFactory().post("/", headers={"Idempotency-Key": "k"})
        request.user = self.user
        view = idempotent(lambda request: pay())
        assert view(request).content == view(request).content
        assert Payment.objects.count() == 1


@run_as(atomic_requests=[False])  # Django refuses async views under ATOMIC_REQUESTS
class AsyncViews:
    def test_the_async_orm_commits_and_rolls_back_with_the_key(self):
        class Pay(IdempotentMixin, View):
            async def post(self, request):
                payment = await Payment.objects.acreate()
                assert "Fail" not in request.headers
                return JsonResponse({"id": payment.pk}, status=201)

        self.serve(Pay.as_view())
        assert self.send(Fail="1").status_code == 500
        self.assert_once()

    def test_through_the_async_client(self):
        @self.serve
        @login_required
        @idempotent
        async def view(request):
            return JsonResponse({"id": (await Payment.objects.acreate()).pk})

        self.async_client.force_login(self.user)
        first, retry = (
            async_to_sync(self.async_client.post)("/", headers={"Idempotency-Key": "k"}) for _ in "12"
        )
        assert (retry.content, is_replay(retry), Payment.objects.count()) == (first.content, True, 1)
