"""The settings of the tests' Django project, and temporary routes for it."""

import contextlib
import types

import django
from django.conf import settings
from django.test import override_settings

urlpatterns = []


def configure_django():
    if settings.configured:
        return
    settings.configure(
        ROOT_URLCONF=__name__,
        ALLOWED_HOSTS=["*"],
        SECRET_KEY="test",
        INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes"],
        # Threads share this database for as long as one connection stays open.
        DATABASES={
            "default": {
                "ENGINE": "django.db.backends.sqlite3",
                "NAME": "file:tests?mode=memory&cache=shared",
            }
        },
        PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
        REST_FRAMEWORK={
            "DEFAULT_AUTHENTICATION_CLASSES": [],
            "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
        },
    )
    django.setup()


@contextlib.contextmanager
def use_routes(patterns, **overrides):
    """Replaces the project's routes and other settings until the block ends."""
    urlconf = types.ModuleType("urls")
    urlconf.urlpatterns = patterns
    with override_settings(ROOT_URLCONF=urlconf, **overrides):
        yield
